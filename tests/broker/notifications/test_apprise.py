import asyncio
import email
import email.policy
import json
import logging
import subprocess
import sys

import pytest
from aiosmtpd.smtp import SMTP
from sqlalchemy import update

from hopseal_broker import config
from hopseal_broker.broker import Broker
from hopseal_broker.errors import OperatorError
from hopseal_broker.observability import metrics
from hopseal_broker.store.models import User
from hopseal_broker.testing import LocalBroker
from tests.broker.notifications.support import wait_for_empty_queue


class Mailbox(list):
    async def handle_DATA(self, _server, _session, envelope):
        self.append(envelope)
        return "250 OK"


@pytest.fixture
async def mailbox():
    box = Mailbox()
    server = await asyncio.get_running_loop().create_server(lambda: SMTP(box, hostname="mail.test"), "127.0.0.1", 0)
    box.port = server.sockets[0].getsockname()[1]
    yield box
    server.close()


@pytest.fixture
def notify(receiver, mailbox):
    return {
        "by_email": [f"mailto://127.0.0.1:{mailbox.port}?from=hopseal@example.com&to={{email}}"],
        "people": {"corp|alice": [f"json://127.0.0.1:{receiver.port}/hook-s3cret"]},
    }


async def test_a_webhook_is_retried_and_gets_no_details(broker, oauth, receiver, caplog):
    caplog.set_level(logging.WARNING, "uvicorn.access")  # The receiver's own log.
    caplog.set_level(logging.DEBUG)
    receiver.responses["/hook-s3cret"] = [500]
    failures = metrics.PUSH_FAILURES.labels("apprise")._value
    initial_count = failures.get()
    approval = await oauth.create_approval()
    await wait_for_empty_queue(broker)
    assert receiver.requests["/hook-s3cret"].qsize() == 2
    assert failures.get() == initial_count + 1
    _, body = await receiver.wait_for_request("/hook-s3cret")
    assert (json.loads(body)["title"], json.loads(body)["message"]) == (
        "Payments asks for your approval",
        approval["url"],
    )
    assert b"Lisboa" not in body
    assert "notify.people.corp|alice.0" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.broker(max_pending=20)
async def test_email_is_plain_text_and_sent_only_to_the_verified_address(broker, oauth, alice, mailbox):
    valid_addresses = ["alice@example.com", "alice+trips@example.com", "o'brien@example.com"]
    invalid_addresses = [
        "a@example.com,b@example.com",
        "a@example.com&bcc=b@example.com",
        "a b@example.com",
        "a%2Cb@example.com",
    ]
    chain = await oauth.create_chain()
    for address in (*invalid_addresses, None, *valid_addresses):
        await broker.broker.store.write(
            lambda connection, to: connection.execute(update(User).values(email=to)), address
        )
        approval = await oauth.create_approval(chain=chain)
        await wait_for_empty_queue(broker)
    assert [envelope.rcpt_tos for envelope in mailbox] == [[address] for address in valid_addresses]
    mail = email.message_from_bytes(mailbox[-1].content, policy=email.policy.default)
    assert (mail.get_content_type(), mail["subject"]) == ("text/plain", "Payments asks for your approval")
    assert mail.get_content().strip() == approval["url"]


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ({"by_email": ["json://127.0.0.1/s3cret"]}, "notify.by_email.0"),
        ({"by_email": ["json://{email}/s3cret"]}, "notify.by_email.0"),
        ({"by_email": ["nothing://s3cret/{email}"]}, "notify.by_email.0"),
        ({"people": {"local|alice": ["s3cret"]}}, "notify.people.local|alice.0"),
        ({"people": {"json://127.0.0.1/s3cret": []}}, "notify.people"),
    ],
)
def test_a_config_error_names_the_key_and_not_the_url(tmp_path, table, key, caplog):
    with pytest.raises(OperatorError) as exception_info:
        Broker(config.load(LocalBroker(tmp_path, agents={}, notify=table).config_file))
    assert key in str(exception_info.value)
    assert "s3cret" not in str(exception_info.value) + caplog.text


def test_the_channels_libraries_are_not_imported_with_the_broker():
    script = "import sys, hopseal_broker.server.app; assert not {'apprise', 'pywebpush'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
