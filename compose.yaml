# Microsoft SQL Server for the test suite; see CONTRIBUTING.md. Starting it accepts the image's licence.
services:
  sqlserver:
    image: mcr.microsoft.com/mssql/server:2022-latest
    environment:
      ACCEPT_EULA: "Y"
      MSSQL_SA_PASSWORD: Applock-test-1
    ports:
      - "127.0.0.1:1433:1433"
    healthcheck:
      test: ["CMD", "/opt/mssql-tools18/bin/sqlcmd", "-C", "-U", "sa", "-P", "Applock-test-1", "-Q", "SELECT 1"]
      interval: 3s
      retries: 40
