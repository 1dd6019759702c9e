//! llama.cpp's quantiser, which picks each tensor's format as `llama-quantize` does.

use std::path::Path;
use std::str::FromStr;

use super::{c_path, failure, prepare, sys};
use crate::Error;

/// The most tensor data that the quantiser holds at once.
const BUFFER_BYTES: usize = 64 << 20;

/// The formats that give good results without an importance matrix.
const FORMATS: [(&str, sys::llama_ftype); 18] = [
    ("q2_k", sys::LLAMA_FTYPE_MOSTLY_Q2_K),
    ("q3_k_s", sys::LLAMA_FTYPE_MOSTLY_Q3_K_S),
    ("q3_k_m", sys::LLAMA_FTYPE_MOSTLY_Q3_K_M),
    ("q3_k_l", sys::LLAMA_FTYPE_MOSTLY_Q3_K_L),
    ("iq4_xs", sys::LLAMA_FTYPE_MOSTLY_IQ4_XS),
    ("q4_0", sys::LLAMA_FTYPE_MOSTLY_Q4_0),
    ("q4_1", sys::LLAMA_FTYPE_MOSTLY_Q4_1),
    ("q4_k_s", sys::LLAMA_FTYPE_MOSTLY_Q4_K_S),
    ("q4_k_m", sys::LLAMA_FTYPE_MOSTLY_Q4_K_M),
    ("q5_0", sys::LLAMA_FTYPE_MOSTLY_Q5_0),
    ("q5_1", sys::LLAMA_FTYPE_MOSTLY_Q5_1),
    ("q5_k_s", sys::LLAMA_FTYPE_MOSTLY_Q5_K_S),
    ("q5_k_m", sys::LLAMA_FTYPE_MOSTLY_Q5_K_M),
    ("q6_k", sys::LLAMA_FTYPE_MOSTLY_Q6_K),
    ("q8_0", sys::LLAMA_FTYPE_MOSTLY_Q8_0),
    ("f16", sys::LLAMA_FTYPE_MOSTLY_F16),
    ("bf16", sys::LLAMA_FTYPE_MOSTLY_BF16),
    ("f32", sys::LLAMA_FTYPE_ALL_F32),
];

/// A format that weights can be written in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantisation {
    pub name: &'static str,
    format: sys::llama_ftype,
}

impl FromStr for Quantisation {
    type Err = Error;

    fn from_str(wanted: &str) -> Result<Self, Error> {
        let found = FORMATS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(name, format)| Self { name, format }).ok_or_else(|| {
            let names = FORMATS.map(|(name, _)| name).join(", ");
            Error::new(format!("cannot quantise to {wanted:?}; choose from {names}"))
        })
    }
}

impl Quantisation {
    /// Writes the unquantised GGUF file `from` in this format.
    pub fn apply(self, from: &Path, to: &Path) -> Result<(), Error> {
        prepare();
        let (from, to) = (c_path(from)?, c_path(to)?);
        // SAFETY: the defaults are valid parameters, and they and both paths outlive the call.
        let status = unsafe {
            let mut params = sys::llama_model_quantize_default_params();
            params.ftype = self.format;
            params.nthread = i32::try_from(num_cpus::get()).unwrap_or(1);
            params.max_buf_size = BUFFER_BYTES;
            sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params)
        };
        (status == 0).ok_or_else(|| failure(format_args!("cannot quantise to {}", self.name)))
    }
}
