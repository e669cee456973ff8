"""One `ApprovalHandler` subclass per `authorization_details` type. The registry imports every module here."""
