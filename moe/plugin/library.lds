/* Keeps a loadable plugin's code and registries apart from its host's. */
{
  global: moe_plugin_*;
  local: *;
};
