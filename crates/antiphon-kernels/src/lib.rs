//! CPU kernels that take over llama.cpp's quantised matrix products and attention on x86-64.
//!
//! Each kernel is written once, over a small set of vector operations (`isa`). The `hook` offers them
//! to ggml, which keeps its thread pool and every operation, format and device that they do not take.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod attention;
#[cfg(target_arch = "x86_64")]
mod formats;
#[cfg(target_arch = "x86_64")]
mod hook;
#[cfg(target_arch = "x86_64")]
mod input;
#[cfg(target_arch = "x86_64")]
mod isa;
#[cfg(target_arch = "x86_64")]
mod product;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

/// Turns the kernels on or off for the whole process, and names the instruction set now in use.
///
/// Call it before llama.cpp loads its first model, even to turn them off: ggml reads its list of
/// buffer types once. Weights keep the kernels that they were loaded for.
pub fn switch(on: bool) -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    return hook::switch(on);
    #[cfg(not(target_arch = "x86_64"))]
    {
        _ = on;
        None
    }
}
