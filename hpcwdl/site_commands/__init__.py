"""The `hpcwdl site` commands: init, show, check and cron."""
