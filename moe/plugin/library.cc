#include "moe/plugin/library.h"

const char* moe_plugin_interface_version() { return moe::InterfaceVersion(); }

void moe_plugin_registries(moe::Registries* registries) {
  *registries = {&moe::Registry<moe::Router>::Global(),
                 &moe::Registry<moe::Expert>::Global(),
                 &moe::Registry<moe::Backend>::Global(),
                 moe::Format::Names,
                 moe::Format::FromName,
                 moe::Format::Problem};
}
