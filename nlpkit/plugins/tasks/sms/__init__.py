"""The `unilm-sms` task."""
