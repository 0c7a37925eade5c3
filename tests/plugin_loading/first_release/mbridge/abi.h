/* The ABI as it was first released. Never change this copy: what is built against it must go on working. */
#ifndef MBRIDGE_ABI_H
#define MBRIDGE_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MB_ABI_MAJOR 1
#define MB_MAX_RANK 6

typedef struct mb_call mb_call;

enum { MB_HF = 0, MB_MEGATRON = 1 };

enum { MB_ABSENT = 0, MB_NULL, MB_BOOL, MB_INTEGER, MB_REAL, MB_TEXT, MB_LIST, MB_OBJECT };

typedef struct mb_value {
  size_t struct_size;
  int32_t kind;
  int64_t integer;
  double real;
  const char* text;
} mb_value;

enum { MB_WEIGHT = 0, MB_COPY, MB_DERIVED };

typedef struct mb_hf_tensor {
  size_t struct_size;
  const char* name;
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t role;
  int32_t copy_of;
} mb_hf_tensor;

enum {
  MB_EXPERTS = 1,
  MB_VOCABULARY = 2,
  MB_FLOAT32 = 4,
  MB_NEVER_NARROW = 8,
  MB_QUANTISABLE = 16,
  MB_SERVED_TOGETHER = 32
};

typedef struct mb_section {
  int64_t rows;
  const char* name;
} mb_section;

typedef struct mb_parameter {
  size_t struct_size;
  const char* name;
  const char* other_name;
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t parallel_axis;
  uint32_t flags;
  int32_t section_count;
  const mb_section* sections;
} mb_parameter;

typedef struct mb_view {
  int32_t tensor;
  int64_t origin[MB_MAX_RANK];
  int32_t axis[MB_MAX_RANK];
  int32_t step[MB_MAX_RANK];
} mb_view;

typedef struct mb_piece {
  size_t struct_size;
  int32_t rank;
  int64_t size[MB_MAX_RANK];
  mb_view views[2];
} mb_piece;

typedef struct mb_module {
  size_t struct_size;
  const char* name;
  int64_t experts;
  int32_t outside_engine;
} mb_module;

typedef struct mb_option {
  const char* name;
  int32_t count;
  const double* values;
} mb_option;

typedef struct mb_op {
  size_t struct_size;
  const char* name;
  const char* place;
  int32_t input_count;
  const int32_t* inputs;
  int32_t parameter_count;
  const int32_t* parameters;
  int32_t option_count;
  const mb_option* options;
} mb_op;

typedef struct mb_host {
  size_t struct_size;
  uint32_t abi_major;

  void (*fail)(mb_call* call, const char* message);

  void (*refuse)(mb_call* call, const char* message);

  void (*get)(mb_call* call, int32_t side, const char* path, mb_value* value);
  void (*set)(mb_call* call, int32_t side, const char* path, const mb_value* value);

  int32_t (*has_form)(mb_call* call, const char* form, const char* sign, int32_t usual);

  int32_t (*add_hf_tensor)(mb_call* call, const mb_hf_tensor* tensor);
  int32_t (*add_parameter)(mb_call* call, const mb_parameter* parameter);
  void (*add_piece)(mb_call* call, const mb_piece* piece);
  void (*add_module)(mb_call* call, const mb_module* module);

  int32_t (*add_op)(mb_call* call, const mb_op* op);
} mb_host;

typedef struct mb_lora_target {
  const char* megatron_module;
  const char* hf_modules;
} mb_lora_target;

typedef struct mb_architecture {
  size_t struct_size;
  const char* model_type;
  const char* hf_class;
  void* user;

  void (*translate)(void* user, mb_call* call, int32_t to);

  void (*describe)(void* user, mb_call* call);

  int32_t lora_target_count;
  const mb_lora_target* lora_targets;
} mb_architecture;

typedef struct mb_plugin {
  size_t struct_size;
  uint32_t abi_major;
  const char* name;
  const char* version;
  int32_t architecture_count;
  const mb_architecture* const* architectures;
} mb_plugin;

__attribute__((visibility("default"))) const mb_plugin* mb_plugin_entry(const mb_host* host);

#ifdef __cplusplus
}
#endif

#endif
