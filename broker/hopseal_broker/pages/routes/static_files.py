"""Serves the static assets."""

from fastapi import APIRouter, HTTPException, Response

from hopseal_broker.pages.rendering import assets

router = APIRouter()


@router.get("/static/{version}/{name}")
async def serve_asset(version: str, name: str) -> Response:
    asset = assets.ASSETS.get(name)
    if asset is None:
        raise HTTPException(404)
    # During a rolling upgrade, a page may request another version's asset. That response must not be cached.
    headers = {"Cache-Control": "max-age=31536000, immutable"} if version == assets.VERSION else {}
    return Response(asset.content, media_type=asset.media_type, headers=headers)
