-- Insert a row in the transaction that makes the change:
--
--   INSERT INTO outbox (queue, body) VALUES ('orders', '{"order": 17}');
CREATE TABLE outbox (
    -- The message's idempotency key.
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    queue text NOT NULL,
    body json NOT NULL,
    send_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    last_error text
);

CREATE INDEX ON outbox (send_at);
