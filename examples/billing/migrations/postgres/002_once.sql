CREATE TABLE IF NOT EXISTS "applock_demo_billing_once" (
  op_key bytea NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash bytea NOT NULL,
  result bytea NULL,
  created_at timestamptz NOT NULL
);

CREATE INDEX IF NOT EXISTS "applock_demo_billing_once_created_at" ON "applock_demo_billing_once" (created_at);
