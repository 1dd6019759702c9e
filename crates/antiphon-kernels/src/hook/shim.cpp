// Registers an "extra buffer type" with ggml's CPU backend and forwards its questions to Rust.
// It is C++ only because ggml's interface for this is a pair of abstract classes.

#include "ggml-cpu.h"
#include "traits.h"

#include <algorithm>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

// Mirrors `Callbacks` in mod.rs.
struct antiphon_callbacks {
    bool (*takes_product)(const ggml_tensor * op);
    bool (*takes_attention)(const ggml_tensor * op);
    size_t (*packed_size)(const ggml_tensor * weights);
    void (*pack)(ggml_tensor * weights, const void * rows);
    size_t (*work_size)(const ggml_tensor * op, int threads);
    void (*compute)(ggml_tensor * op, int thread, int threads, void * work, ggml_threadpool * pool);
};

namespace {

antiphon_callbacks rust;
ggml_backend_buffer_type packed_type;

bool is_packed_product(const ggml_tensor * op) {
    return op->op == GGML_OP_MUL_MAT && op->src[0]->buffer && op->src[0]->buffer->buft == &packed_type;
}

struct kernels : ggml::cpu::extra_buffer_type, ggml::cpu::tensor_traits {
    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override {
        if (!is_packed_product(op)) {
            return false;
        }
        const ggml_backend_buffer_t inputs = op->src[1]->buffer;
        return (!inputs || ggml_backend_buffer_is_host(inputs)) && rust.takes_product(op);
    }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor * op) override {
        const bool is_attention = op->op == GGML_OP_FLASH_ATTN_EXT && rust.takes_attention(op);
        return is_attention || is_packed_product(op) ? this : nullptr;
    }

    bool work_size(int threads, const ggml_tensor * op, size_t & size) override {
        size = rust.work_size(op, threads);
        return true;
    }

    bool compute_forward(ggml_compute_params * params, ggml_tensor * op) override {
        rust.compute(op, params->ith, params->nth, params->wdata, params->threadpool);
        return true;
    }
};

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (buffer) {
#ifdef __linux__
        // Every pass reads all the weights, so large pages save many page walks.
        const auto start = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
        madvise(reinterpret_cast<void *>(start & ~uintptr_t{4095}), size, MADV_HUGEPAGE);
#endif
        buffer->buft = type;
        buffer->iface.get_tensor = nullptr;
        buffer->iface.cpy_tensor = nullptr;
        buffer->iface.set_tensor = [](auto, ggml_tensor * weights, const void * rows, size_t offset, size_t size) {
            GGML_ASSERT(offset == 0 && size == ggml_nbytes(weights));
            rust.pack(weights, rows);
        };
    }
    return buffer;
}

}  // namespace

extern "C" void antiphon_register_kernels(antiphon_callbacks callbacks) {
    rust = callbacks;
    packed_type.iface.get_name = [](auto) { return "CPU_ANTIPHON"; };
    packed_type.iface.alloc_buffer = allocate;
    packed_type.iface.get_alignment = [](auto) { return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type()); };
    packed_type.iface.get_alloc_size = [](auto, const ggml_tensor * weights) { return rust.packed_size(weights); };
    packed_type.device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    packed_type.context = static_cast<ggml::cpu::extra_buffer_type *>(new kernels);

    // The first type that takes a tensor gets it. Ours goes after AMX, and before ggml's repacking.
    auto & types = ggml_backend_cpu_get_extra_buffer_types();
    const auto is_repack = [](auto type) { return std::strcmp(ggml_backend_buft_name(type), "CPU_REPACK") == 0; };
    types.insert(std::find_if(types.begin(), types.end(), is_repack), &packed_type);
}
