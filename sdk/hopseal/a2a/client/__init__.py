"""The A2A client: delegates tasks to other agents and verifies their responses."""
