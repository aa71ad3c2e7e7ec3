// Stands for a plugin that was built against another version of the headers.

extern "C" const char* moe_plugin_interface_version() { return "0123456789ab"; }
