"""One token's slow move tasks leave room for another's."""

import json

import pytest
from botocore.exceptions import ClientError

from sqs_support import ACCOUNT, REGION, SECRETS, running

TOKENS = "".join(
    f'[[tokens]]\nname = "{name}"\nsecrets = ["{SECRETS[name]}"]\nadmin = true\n' for name in ("admin", "sender")
)


def test_a_token_at_its_limit_of_moves_does_not_keep_another_from_moving(broker_url, tmp_path):
    queues = [f"slow-move-{n}" for n in range(5)]
    config = TOKENS + "".join(f'[[queues]]\nname = "{queue}"\n' for queue in queues)
    with running(broker_url, tmp_path, config) as gateway:

        def move(token, queue):
            source = f"arn:aws:sqs:{REGION}:{ACCOUNT}:{queue}.dlq"
            return gateway.client(token).start_message_move_task(SourceArn=source, MaxNumberOfMessagesPerSecond=1)

        for queue in queues:
            letters = [{"queue": f"{queue}.dlq", "body": "dead"}] * 100
            gateway.native("POST", "/v1/publish", json.dumps({"messages": letters}))
        for queue in queues[:4]:
            move("admin", queue)
        with pytest.raises(ClientError, match="this token runs 4 moves"):
            move("admin", queues[4])
        assert move("sender", queues[4])["TaskHandle"]
