//! What llama.cpp was built for, and the memory that it has to work with.

use std::ffi::CStr;

use super::{prepare, sys};
use crate::Error;
use crate::error::Doing;

/// The backends and instruction sets in this build.
pub(crate) fn build_description() -> String {
    prepare();
    static WRITING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = WRITING.lock();
    // SAFETY: both return NUL-terminated strings; the lock keeps the second from being rewritten meanwhile.
    let parts =
        unsafe { [sys::llama_version(), sys::llama_print_system_info()].map(|part| CStr::from_ptr(part)) };
    parts.map(CStr::to_string_lossy).join(" ")
}

/// An instruction set that this CPU has and llama.cpp was built without. It takes Rust's target features.
pub(crate) fn unused_instructions() -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let sets = [
        ("AVX2", is_x86_feature_detected!("avx2"), cfg!(target_feature = "avx2")),
        ("AVX-512", is_x86_feature_detected!("avx512f"), cfg!(target_feature = "avx512f")),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let sets: [(&str, bool, bool); 0] = [];
    sets.into_iter().find(|&(_, present, built)| present && !built).map(|(name, ..)| name)
}

/// The free memory of all GPUs, or `None` if there is no GPU.
pub(crate) fn free_gpu_memory() -> Option<u64> {
    prepare();
    // SAFETY: every index is below the count, and the out-pointers are live.
    let free_on = |index| unsafe {
        let device = sys::ggml_backend_dev_get(index);
        let kind = sys::ggml_backend_dev_type(device);
        let (mut free, mut total) = (0, 0);
        matches!(kind, sys::GGML_BACKEND_DEVICE_TYPE_GPU | sys::GGML_BACKEND_DEVICE_TYPE_IGPU).then(|| {
            sys::ggml_backend_dev_memory(device, &raw mut free, &raw mut total);
            free as u64
        })
    };
    // SAFETY: the backends are started.
    (0..unsafe { sys::ggml_backend_dev_count() }).filter_map(free_on).reduce(|a, b| a + b)
}

/// Turns our kernels on or off for the whole process, and names the instruction set that they use.
pub(crate) fn switch_kernels(on: bool) -> Option<&'static str> {
    prepare();
    antiphon_kernels::switch(on)
}

/// The memory that this process may use, in bytes.
pub(crate) fn machine_memory() -> Result<u64, Error> {
    let mut system = sysinfo::System::new().doing(|| "cannot read the size of the memory".into())?;
    system.refresh_memory();
    Ok(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
}
