CREATE TABLE IF NOT EXISTS "applock_demo_billing_once" (
  op_key blob NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash blob NOT NULL,
  result blob NULL,
  created_at text NOT NULL
);

CREATE INDEX IF NOT EXISTS "applock_demo_billing_once_created_at" ON "applock_demo_billing_once" (created_at);
