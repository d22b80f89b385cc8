CREATE TABLE IF NOT EXISTS applock_demo_billing_tenant_invoices (
  tenant   text   NOT NULL,
  number   bigint NOT NULL,
  cents    bigint NOT NULL,
  currency text   NOT NULL,
  status   text   NOT NULL,
  PRIMARY KEY (tenant, number)
);
