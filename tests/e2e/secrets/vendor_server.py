"""A loopback OAuth server that follows one vendor's documentation. It shares no data with the broker's table."""

import json
import secrets
from urllib.parse import parse_qsl, urlencode

from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

INSTANCE_URL = "https://example.my.salesforce.com"
REVOKED_GRANT_RESPONSES = {
    "atlassian": (403, "unauthorized_client"),
    "github": (200, "bad_refresh_token"),
    "microsoft": (400, "interaction_required"),
    "slack": (200, "invalid_refresh_token"),
}
OFFLINE_SCOPES = {"atlassian": "offline_access", "microsoft": "offline_access", "salesforce": "refresh_token"}


class VendorServer:
    def __init__(self, vendor):
        self.vendor = vendor
        self.refresh_tokens = set()
        self.issues_refresh_tokens = True
        self.error_response = None
        self.request_count = 0
        self.overrides = {}
        routes = [Route("/authorize", self.handle_authorization), Route("/token", self.issue_tokens, methods=["POST"])]
        self.app = Starlette(routes=routes)

    async def handle_authorization(self, request):
        self.query = query = request.query_params
        required = {"notion": ("owner", "user"), "atlassian": ("audience", "api.atlassian.com")}.get(self.vendor)
        is_valid = required is None or query.get(required[0]) == required[1]
        result = {"code": "code"} if is_valid else {"error": "invalid_request"}
        return RedirectResponse(f"{query['redirect_uri']}?{urlencode(result | {'state': query['state']})}")

    async def issue_tokens(self, request):
        self.request_count += 1
        if self.error_response:
            return self.error_response
        body = (await request.body()).decode()
        form = json.loads(body) if self.vendor in ("notion", "atlassian") else dict(parse_qsl(body))
        is_refresh = form["grant_type"] == "refresh_token"
        if is_refresh:
            if self.vendor == "salesforce" and "scope" in form:
                return JSONResponse({"error": "invalid_request"}, 400)
            if form["refresh_token"] not in self.refresh_tokens:
                status, code = REVOKED_GRANT_RESPONSES.get(self.vendor, (400, "invalid_grant"))
                return JSONResponse({"error": code}, status)
            self.refresh_tokens.remove(form["refresh_token"])
        response = self.build_response(form) | self.overrides
        if self.vendor == "slack" and not is_refresh:
            response = {"ok": True, "access_token": "bot-token", "scope": "commands", "authed_user": response}
        return JSONResponse(response)

    def build_response(self, form):
        granted = self.query.get("user_scope" if self.vendor == "slack" else "scope", "")
        scope = form.get("scope", granted) if self.vendor in ("microsoft", "google") else granted
        self.access_token = secrets.token_hex()
        response = {"access_token": self.access_token, "scope": scope, "id_token": "private"}
        is_offline = self.vendor not in OFFLINE_SCOPES or OFFLINE_SCOPES[self.vendor] in scope.split()
        match self.vendor:
            case "github":
                response["scope"] = ""
            case "notion":
                del response["scope"]
            case "microsoft":
                response["scope"] = scope.replace("read", "https://graph.microsoft.com/Read")
            case "salesforce":
                response |= {"instance_url": INSTANCE_URL, "signature": "private"}
            case "google":
                response["scope"] = scope.replace("email", "https://www.googleapis.com/auth/userinfo.email")
                is_offline = (self.query.get("access_type"), self.query.get("prompt")) == ("offline", "consent")
        if is_offline and self.issues_refresh_tokens:
            response["refresh_token"] = secrets.token_hex()
            self.refresh_tokens.add(response["refresh_token"])
        return response
