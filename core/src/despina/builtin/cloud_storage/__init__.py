"""Model repositories in object storage: `s3://`, `gs://` and `as://`."""
