"""The test broker's scopes and agents. mallory is a registered agent that tests use as the malicious party."""

BOOK, CHARGE = "trips:book", "payments:charge"
SCOPES = {BOOK: "Book travel for you", CHARGE: "Ask you to approve payments", "mail:send": "Send mail as you"}
AGENTS = {
    "app": {"name": "Trip Assistant", "starts_from": {"corp": "app-client"}, "may_call": {"travel": [BOOK, CHARGE]}},
    "travel": {"name": "Travel", "may_call": {"booking": [BOOK, CHARGE]}},
    "booking": {"name": "Booking", "may_call": {"payments": [CHARGE]}},
    "payments": {"name": "Payments", "may_ask": {"payment": CHARGE}},
    "mallory": {"may_call": {"payments": [CHARGE]}, "may_ask": {"payment": CHARGE}},
}
MAY_REQUEST_ALL_TYPES = {"may_ask": {"payment": CHARGE, "action": CHARGE, "scope": CHARGE}}
PAYMENT = {
    "type": "payment",
    "amount": "412.50",
    "currency": "EUR",
    "payee": {"id": "PT50000201231234567890154", "name": "Hotel Lisboa"},
}
