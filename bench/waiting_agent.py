"""One agent of `bench.waiting`: `python -m bench.waiting_agent URL [CALLEE_URL]`. With no callee, it pays."""

import resource
import sys
from urllib.parse import urlsplit

import uvicorn

import hopseal
from bench.agent import Echo, build_card
from hopseal_trip.payments import PRICE

MAX_OPEN_FILES = 1024


def limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))


def main(url: str, callee_url: str | None = None) -> None:
    async def handle_text(text: str) -> str:
        if callee_url:
            return (await hopseal.caller().delegate(callee_url, text)).text
        return (await hopseal.caller().approve(PRICE)).id

    limit_open_files()
    app = hopseal.a2a.serve(hopseal.Agent.from_env(), build_card(url), Echo(handle_text), resume=True)
    uvicorn.run(app, port=urlsplit(url).port or 0, log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
