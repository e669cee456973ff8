"""The web pages for users: enrolment, sign-in, consent, the inbox, approvals and the account page."""
