"""The manifest and service worker of the installable web app, which iOS requires for Web Push."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from hopseal_broker.pages.context import PageContextDependency
from hopseal_broker.pages.rendering import assets
from hopseal_broker.pages.routes import static_files

router = APIRouter()


@router.get("/service-worker.js")
async def serve_service_worker() -> Response:
    """Served at the root, unversioned: a worker's scope is limited to its directory, and its URL must be stable."""
    return await static_files.serve_asset("", "service-worker.js")


@router.get("/manifest.webmanifest")
async def serve_manifest(page_context: PageContextDependency) -> Response:
    url = page_context.config.url
    icons = [
        {
            "src": url(assets.get_asset_path(f"icon-{size}.png")),
            "sizes": f"{size}x{size}",
            "type": "image/png",
            "purpose": "any maskable",
        }
        for size in (192, 512)
    ]
    members = {
        "id": url("/"),
        "name": "Hopseal",
        "start_url": url("/inbox"),
        "scope": url("/"),
        "icons": icons,
    }
    appearance = {"display": "standalone", "theme_color": "#0f766e", "background_color": "#f3f5f4"}
    return JSONResponse(members | appearance, media_type="application/manifest+json")
