"""The audit log and the operator's reports."""
