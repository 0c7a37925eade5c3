/* A plugin from a time when each struct was shorter, with its own declarations of them. Each struct that it hands over
 * ends where unmapped memory begins, so a host that reads or writes one byte more crashes. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  size_t size;
  int32_t kind;
  int64_t integer;
} Value;

typedef struct {
  size_t size;
  const char* name;
  int32_t rank;
  int64_t shape[6];
} Tensor;

typedef struct {
  size_t size;
  const char *name, *other_name;
  int32_t rank;
  int64_t shape[6];
} Parameter;

typedef struct {
  size_t size;
  int32_t rank;
  int64_t extent[6];
  struct {
    int32_t tensor;
    int64_t origin[6];
    int32_t axis[6], step[6];
  } views[2];
} Piece;

typedef struct {
  size_t size;
  uint32_t major;
  void (*fail)(void* call, const char* message);
  void (*refuse)(void* call, const char* message);
  void (*get)(void* call, int32_t side, const char* path, Value* value);
  void (*set)(void* call, int32_t side, const char* path, const Value* value);
  int32_t (*has_form)(void* call, const char* form, const char* sign, int32_t usual);
  int32_t (*add_tensor)(void* call, const Tensor* tensor);
  int32_t (*add_parameter)(void* call, const Parameter* parameter);
  void (*add_piece)(void* call, const Piece* piece);
} Host;

typedef struct {
  size_t size;
  const char *model_type, *hf_class;
  void* user;
  void (*translate)(void* user, void* call, int32_t to);
  void (*describe)(void* user, void* call);
} Architecture;

typedef struct {
  size_t size;
  uint32_t major;
  const char *name, *version;
  int32_t count;
  const Architecture* const* architectures;
} Plugin;

static const Host* host;

static void* at_the_edge(const void* content, size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + page, page, PROT_NONE);
  return memcpy(pages + page - size, content, size);
}
#define AT_THE_EDGE(Type, ...) ((Type*)at_the_edge(&(Type){sizeof(Type), __VA_ARGS__}, sizeof(Type)))

static Value* get(void* call, int32_t side, const char* key) {
  Value* value = AT_THE_EDGE(Value, 0);
  host->get(call, side, key, value);
  return value;
}

static void translate(void* user, void* call, int32_t to) {
  const char* keys[] = {"num_layers", "hidden_size", "num_attention_heads", "vocab_size"};
  (void)user;
  for (int i = 0; i < 4; ++i) host->set(call, to, keys[i], get(call, 1 - to, keys[i]));
}

/* Hugging Face's table is the transpose of Megatron's. */
static void describe(void* user, void* call) {
  const int64_t rows = get(call, 1, "vocab_size")->integer, columns = get(call, 1, "hidden_size")->integer;
  const int32_t tensor = host->add_tensor(call, AT_THE_EDGE(Tensor, "table", 2, {columns, rows}));
  const int32_t parameter =
      host->add_parameter(call, AT_THE_EDGE(Parameter, "embedding.word_embeddings.weight", NULL, 2, {rows, columns}));
  (void)user;
  host->add_piece(
      call, AT_THE_EDGE(Piece, 2, {rows, columns}, {{tensor, {0}, {1, 0}, {1, 1}}, {parameter, {0}, {0, 1}, {1, 1}}}));
}

__attribute__((visibility("default"))) const Plugin* mb_plugin_entry(const Host* table) {
  static const Architecture* architectures[1];
  host = table;
  architectures[0] = AT_THE_EDGE(Architecture, "earlier", "Earlier", NULL, translate, describe);
  return AT_THE_EDGE(Plugin, 1, "earlier", "0", 1, architectures);
}
