/* A whole plugin in plain C, with no wrapper. Its model looks at one token: an embedding, layers that each add a linear
 * map of the hidden state to it, and a head. */

#include <stdio.h>

#include "mbridge/abi.h"

static const mb_host* host;

static int64_t count(mb_call* call, int32_t side, const char* key) {
  mb_value value = {.struct_size = sizeof value};
  host->get(call, side, key, &value);
  if (value.kind == MB_INTEGER && value.integer > 0) return value.integer;
  char message[128];
  snprintf(message, sizeof message, "%s should be a positive whole number", key);
  host->fail(call, message);
  return 0;
}

static void set(mb_call* call, int32_t side, const char* key, int32_t kind, int64_t integer) {
  const mb_value value = {.struct_size = sizeof value, .kind = kind, .integer = integer};
  host->set(call, side, key, &value);
}

static void translate(void* user, mb_call* call, int32_t to) {
  /* By MB_HF and MB_MEGATRON. */
  static const char* const keys[3][2] = {
      {"vocab_size", "vocab_size"}, {"hidden_size", "hidden_size"}, {"num_hidden_layers", "num_layers"}};
  (void)user;
  for (int i = 0; i < 3; ++i) set(call, to, keys[i][to], MB_INTEGER, count(call, 1 - to, keys[i][1 - to]));
  if (to == MB_HF) return;
  set(call, to, "num_attention_heads", MB_INTEGER, 1); /* Megatron always wants it */
  set(call, to, "share_embeddings_and_output_weights", MB_BOOL, 0);
}

/* A matrix that is the same on both sides. Returns the number of Megatron's. */
static int32_t matrix(mb_call* call, const char* hf_name, const char* name, int64_t rows, uint32_t flags) {
  const int64_t columns = count(call, MB_MEGATRON, "hidden_size");
  const mb_hf_tensor tensor = {.struct_size = sizeof tensor, .name = hf_name, .rank = 2, .shape = {rows, columns}};
  const mb_parameter parameter = {.struct_size = sizeof parameter,
                                  .name = name,
                                  .rank = 2,
                                  .shape = {rows, columns},
                                  .parallel_axis = flags == MB_VOCABULARY ? 0 : -1,
                                  .flags = flags};
  const mb_view whole = {.axis = {0, 1}, .step = {1, 1}};
  mb_piece piece = {.struct_size = sizeof piece, .rank = 2, .size = {rows, columns}, .views = {whole, whole}};
  piece.views[MB_HF].tensor = host->add_hf_tensor(call, &tensor);
  piece.views[MB_MEGATRON].tensor = host->add_parameter(call, &parameter);
  host->add_piece(call, &piece);
  return piece.views[MB_MEGATRON].tensor;
}

/* ops.hpp says what each op takes. A negative number leaves an input or the parameter out. */
static int32_t op(mb_call* call, const char* name, int32_t first, int32_t second, int32_t parameter, double ahead) {
  const int32_t inputs[] = {first, second};
  const mb_option option = {"ahead", 1, &ahead};
  const mb_op step = {.struct_size = sizeof step,
                      .name = name,
                      .input_count = (first >= 0) + (second >= 0),
                      .inputs = inputs,
                      .parameter_count = parameter >= 0,
                      .parameters = &parameter,
                      .option_count = 1,
                      .options = &option};
  return host->add_op(call, &step);
}

static void describe(void* user, mb_call* call) {
  const int64_t vocabulary = count(call, MB_MEGATRON, "vocab_size"), hidden = count(call, MB_MEGATRON, "hidden_size");
  const int32_t table = matrix(call, "embed.weight", "embedding.word_embeddings.weight", vocabulary, MB_VOCABULARY);
  int32_t x = op(call, "embedding", -1, -1, table, 0);
  (void)user;
  for (int i = 0; i < count(call, MB_MEGATRON, "num_layers"); ++i) {
    char hf_name[64], name[64];
    snprintf(hf_name, sizeof hf_name, "layers.%d.weight", i);
    snprintf(name, sizeof name, "decoder.layers.%d.linear.weight", i);
    op(call, "layer", -1, -1, -1, 0);
    x = op(call, "add", x, op(call, "linear", x, -1, matrix(call, hf_name, name, hidden, 0), 0), -1, 0);
  }
  op(call, "head", -1, -1, -1, 0);
  op(call, "predict", x, -1, matrix(call, "head.weight", "output_layer.weight", vocabulary, MB_VOCABULARY), 1);
}

const mb_plugin* mb_plugin_entry(const mb_host* table) {
  static const mb_architecture bigram = {.struct_size = sizeof bigram,
                                         .model_type = "bigram",
                                         .hf_class = "BigramForCausalLM",
                                         .translate = translate,
                                         .describe = describe};
  static const mb_architecture* const architectures[] = {&bigram};
  static const mb_plugin plugin = {sizeof plugin, MB_ABI_MAJOR, "example_c", "1.0", 1, architectures};
  host = table;
  /* The host must have the last function that is used here. */
  const size_t needed = offsetof(mb_host, add_op) + sizeof table->add_op;
  return table->abi_major == MB_ABI_MAJOR && table->struct_size >= needed ? &plugin : NULL;
}
