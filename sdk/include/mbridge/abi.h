/* The contract between mbridge and a plugin. Plain C: no exception or library type crosses it.
 *
 * Within a major version, fields and functions are only appended. Every struct starts with its size, and a reader
 * takes the fields beyond it as zero. The host copies what it is given before a call returns. */
#ifndef MBRIDGE_ABI_H
#define MBRIDGE_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MB_ABI_MAJOR 1
#define MB_MAX_RANK 6

/* One call from the host into a plugin. Valid until that call returns, and on that thread only. */
typedef struct mb_call mb_call;

/* Hugging Face's config.json, or the fields of Megatron's model provider. */
enum { MB_HF = 0, MB_MEGATRON = 1 };

enum { MB_ABSENT = 0, MB_NULL, MB_BOOL, MB_INTEGER, MB_REAL, MB_TEXT, MB_LIST, MB_OBJECT };

typedef struct mb_value {
  size_t struct_size;
  int32_t kind;
  int64_t integer; /* also a bool, and the length of a list or an object */
  double real;
  const char* text; /* from the host: valid until the next `set` */
} mb_value;

enum {
  MB_WEIGHT = 0, /* each element is in exactly one piece */
  MB_COPY,       /* equal to another tensor: checked on import, written again on export */
  MB_DERIVED     /* follows from the config: dropped if present, and never written */
};

typedef struct mb_hf_tensor {
  size_t struct_size;
  const char* name;
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t role;
  int32_t copy_of;
} mb_hf_tensor;

enum {
  MB_EXPERTS = 1,    /* the first axis counts routed experts */
  MB_VOCABULARY = 2, /* Megatron may add rows */
  MB_FLOAT32 = 4,    /* Megatron keeps it in float32 */
  MB_NEVER_NARROW = 8,
  MB_QUANTISABLE = 16,    /* a linear layer's weight that loaders accept quantised; all others stay plain */
  MB_SERVED_TOGETHER = 32 /* servers fuse it with the sibling modules that are so marked, under one global scale */
};

/* Rows that tensor parallelism cuts on their own. A named section is stored under a key of its own. */
typedef struct mb_section {
  int64_t rows;
  const char* name;
} mb_section;

/* A parameter of the whole Megatron model, under its module's name with layers counted globally. */
typedef struct mb_parameter {
  size_t struct_size;
  const char* name;
  const char* other_name; /* under layer specs that fuse differently; may be null */
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t parallel_axis; /* the one that tensor parallelism cuts, or -1 */
  uint32_t flags;
  int32_t section_count; /* along the first axis after any experts */
  const mb_section* sections;
} mb_parameter;

/* The piece's axis k runs along the tensor's axis[k] from `origin`, step[k] elements at a time. */
typedef struct mb_view {
  int32_t tensor;
  int64_t origin[MB_MAX_RANK];
  int32_t axis[MB_MAX_RANK];
  int32_t step[MB_MAX_RANK];
} mb_view;

/* Elements that a Hugging Face tensor and a Megatron parameter have in common. */
typedef struct mb_piece {
  size_t struct_size;
  int32_t rank;
  int64_t size[MB_MAX_RANK];
  mb_view views[2]; /* by MB_HF and MB_MEGATRON */
} mb_piece;

/* A module for which Megatron's loader wants an `_extra_state` entry. */
typedef struct mb_module {
  size_t struct_size;
  const char* name;
  int64_t experts;        /* zero for a module that is not a group of experts */
  int32_t outside_engine; /* not a Transformer Engine module */
} mb_module;

typedef struct mb_option {
  const char* name;
  int32_t count;
  const double* values;
} mb_option;

/* One step of the forward pass, as one device would run it. ops.hpp lists the names, and what each takes. Ops are
 * checked only when a model is run, so one that the host lacks does not hinder a conversion. */
typedef struct mb_op {
  size_t struct_size;
  const char* name;
  const char* place; /* in the model, for messages; may be null */
  int32_t input_count;
  const int32_t* inputs; /* earlier ops */
  int32_t parameter_count;
  const int32_t* parameters;
  int32_t option_count;
  const mb_option* options;
} mb_op;

/* Once a call has failed, these do nothing more, and those that return a number return -1. */
typedef struct mb_host {
  size_t struct_size;
  uint32_t abi_major;

  /* The call cannot go on. */
  void (*fail)(mb_call* call, const char* message);
  /* The other side cannot express a setting. The call goes on, so that the user hears of them all. */
  void (*refuse)(mb_call* call, const char* message);

  /* A path is keys and list positions with slashes between. Setting a list or an object makes an empty one. */
  void (*get)(mb_call* call, int32_t side, const char* path, mb_value* value);
  void (*set)(mb_call* call, int32_t side, const char* path, const mb_value* value);

  /* Whether the Hugging Face files have an optional form. The answer is the user's if they asked for one; else
   * whether the files hold the tensor `sign`; else what an import recorded; else `usual`. */
  int32_t (*has_form)(mb_call* call, const char* form, const char* sign, int32_t usual);

  /* These two return the number by which views name the tensor. */
  int32_t (*add_hf_tensor)(mb_call* call, const mb_hf_tensor* tensor);
  int32_t (*add_parameter)(mb_call* call, const mb_parameter* parameter);
  void (*add_piece)(mb_call* call, const mb_piece* piece);
  void (*add_module)(mb_call* call, const mb_module* module);

  /* Returns the number by which later ops name its result. */
  int32_t (*add_op)(mb_call* call, const mb_op* op);
} mb_host;

typedef struct mb_lora_target {
  const char* megatron_module;
  const char* hf_modules; /* with commas between */
} mb_lora_target;

typedef struct mb_architecture {
  size_t struct_size;
  const char* model_type;
  const char* hf_class;
  void* user; /* passed to the callbacks; lives as long as the library */

  /* The provider: reads the other side's settings, and writes those of the side `to`. */
  void (*translate)(void* user, mb_call* call, int32_t to);
  /* Reads Megatron's settings. Adds tensors, parameters, pieces and modules, and the ops of any forward pass. */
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
  const mb_architecture* const* architectures; /* where several fit a checkpoint, the first is taken */
} mb_plugin;

/* A plugin's one entry point. The host's table lives as long as the process. Returns null to decline the host. */
__attribute__((visibility("default"))) const mb_plugin* mb_plugin_entry(const mb_host* host);

#ifdef __cplusplus
}
#endif

#endif
