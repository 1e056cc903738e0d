"""One LightningModule a task, on one base."""
