"""What the modules `tritonserver` and `tritonfrontend` share with the C API, and the C API itself."""
