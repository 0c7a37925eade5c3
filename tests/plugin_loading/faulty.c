/* A plugin in plain C with one fault, which the environment variable FAULT chooses. */

#include <stdlib.h>
#include <string.h>

#include "mbridge/abi.h"

static const mb_host* host;

static int fault_is(const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

static void translate(void* user, mb_call* call, int32_t to) {
  const char* counts[] = {"num_layers", "hidden_size", "num_attention_heads", "vocab_size"};
  const mb_value four = {sizeof four, MB_INTEGER, 4, 0, NULL};
  (void)user;
  for (int i = 0; i < 4; ++i) host->set(call, to, counts[i], &four);
}

static void describe(void* user, mb_call* call) {
  const mb_hf_tensor tensor = {.struct_size = sizeof tensor, .name = "table", .rank = 1, .shape = {4}};
  const mb_parameter parameter = {.struct_size = sizeof parameter,
                                  .name = "embedding.word_embeddings.weight",
                                  .rank = 1,
                                  .shape = {4},
                                  .parallel_axis = -1};
  mb_piece even = {.struct_size = sizeof even, .rank = 1, .size = {2}, .views = {{.step = {2}}, {.step = {1}}}};
  (void)user;
  even.views[MB_HF].tensor = host->add_hf_tensor(call, &tensor);
  even.views[MB_MEGATRON].tensor = host->add_parameter(call, &parameter);
  host->add_piece(call, &even);

  mb_piece odd = even;
  odd.views[MB_HF].origin[0] = fault_is("overlap") ? 0 : fault_is("outside") ? 2 : 1;
  odd.views[MB_MEGATRON].origin[0] = 2;
  if (!fault_is("gap")) host->add_piece(call, &odd);

  if (!fault_is("unknown-op") && !fault_is("later-input")) return;
  const int32_t input = fault_is("later-input") ? 5 : 0;
  const mb_op first = {.struct_size = sizeof first, .name = input == 0 ? "toy.twist" : "layer", .place = "here"};
  const mb_op last = {sizeof last, "predict", "there", 1, &input, 1, &even.views[MB_MEGATRON].tensor};
  host->add_op(call, &first);
  host->add_op(call, &last);
}

const mb_plugin* mb_plugin_entry(const mb_host* table) {
  static mb_architecture architecture = {.struct_size = sizeof architecture,
                                         .model_type = "toy",
                                         .hf_class = "Toy",
                                         .translate = translate,
                                         .describe = describe};
  static const mb_architecture* const architectures[] = {&architecture};
  static mb_plugin plugin = {sizeof plugin, MB_ABI_MAJOR, "toy", "1", 1, architectures};
  host = table;
  if (fault_is("abi")) plugin.abi_major = MB_ABI_MAJOR + 1;
  if (fault_is("duplicate-type")) architecture.model_type = "llama";
  if (fault_is("no-callback")) architecture.describe = NULL;
  /* As if built when the struct ended here: what lies beyond must not be read. */
  architecture.struct_size = offsetof(mb_architecture, lora_target_count);
  architecture.lora_target_count = 99;
  return fault_is("declines") ? NULL : &plugin;
}
