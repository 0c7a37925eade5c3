#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// Marks a module's entry point.
#define MBRIDGE_EXPORT extern "C" __attribute__((visibility("default")))

// Where this installation keeps its parts, and how they are loaded.
namespace mbridge {

std::string_view version();
std::filesystem::path installation_folder();
std::filesystem::path installed_plugin_folder();

// Loads a shared library for the life of the process, and finds a symbol in it.
void* load_symbol(const std::filesystem::path& library, const std::string& symbol);

// A module is built with the program, so unlike a plugin it may pass C++ types and exceptions.
void* load_module_symbol(const std::string& module, const std::string& symbol);

template <class Function>
Function* load_module(const std::string& module, const std::string& symbol) {
  return reinterpret_cast<Function*>(load_module_symbol(module, symbol));
}

}  // namespace mbridge
