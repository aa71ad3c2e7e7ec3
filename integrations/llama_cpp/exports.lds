{
  global: ggml_backend_init; ggml_backend_dev_count;
  local: *;
};
