mbridge_add_plugin(llama llama.cpp)
