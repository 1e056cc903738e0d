"""One LightningDataModule a task, on one base."""
