//! Writes GGUF files. llama.cpp lays out the header, and tensor data is streamed in after it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use super::sys;

/// A metadata value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Bool(bool),
    U32(u32),
    I32(i32),
    F32(f32),
    Text(String),
    Texts(Vec<String>),
    I32s(Vec<i32>),
}

/// Keys and their values, in the order that they are written.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Metadata(Vec<(String, Value)>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: Value) {
        self.0.push((key.into(), value));
    }
}

/// How a tensor's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Float {
    F32,
    F16,
    Bf16,
}

/// A vector or matrix, without its data.
pub(crate) struct Tensor {
    pub name: String,
    pub float: Float,
    pub rows: u32,
    pub columns: u32,
}

/// Writes a file, calling `data` with the index of each tensor for its little-endian rows.
pub(crate) fn write(
    path: &Path,
    metadata: &Metadata,
    tensors: &[Tensor],
    mut data: impl FnMut(usize, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = Header::new();
    for (key, value) in &metadata.0 {
        header.set(key, value)?;
    }
    let sizes = tensors.iter().map(|tensor| header.add(tensor)).collect::<io::Result<Vec<_>>>()?;

    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    file.write_all(&header.bytes())?;
    for (index, size) in sizes.into_iter().enumerate() {
        let end = file.stream_position()? + size;
        data(index, &mut file)?;
        if file.stream_position()? != end {
            return Err(io::Error::other(format!(
                "the data of {} does not fit its shape",
                tensors[index].name
            )));
        }
        file.write_all(&vec![0; (end.next_multiple_of(header.alignment()) - end) as usize])?;
    }
    file.flush()
}

/// Owns a `gguf_context`, which copies everything that it is given.
struct Header(*mut sys::gguf_context);

impl Header {
    fn new() -> Self {
        // SAFETY: no preconditions, and never null.
        Self(unsafe { sys::gguf_init_empty() })
    }

    fn set(&mut self, key: &str, value: &Value) -> io::Result<()> {
        let key = CString::new(key)?;
        let key = key.as_ptr();
        // SAFETY: every pointer is to a C string or a slice of the stated length that outlives its call.
        unsafe {
            match value {
                Value::Bool(flag) => sys::gguf_set_val_bool(self.0, key, *flag),
                Value::U32(number) => sys::gguf_set_val_u32(self.0, key, *number),
                Value::I32(number) => sys::gguf_set_val_i32(self.0, key, *number),
                Value::F32(number) => sys::gguf_set_val_f32(self.0, key, *number),
                Value::Text(text) => sys::gguf_set_val_str(self.0, key, CString::new(&**text)?.as_ptr()),
                Value::Texts(texts) => {
                    let texts =
                        texts.iter().map(|text| CString::new(&**text)).collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(self.0, key, pointers.as_mut_ptr(), pointers.len());
                }
                Value::I32s(all) => {
                    sys::gguf_set_arr_data(self.0, key, sys::GGUF_TYPE_INT32, all.as_ptr().cast(), all.len());
                }
            }
        }
        Ok(())
    }

    /// Lists a tensor, and returns the size of its data.
    fn add(&mut self, tensor: &Tensor) -> io::Result<u64> {
        let name = CString::new(&*tensor.name)?;
        let kind = match tensor.float {
            Float::F32 => sys::GGML_TYPE_F32,
            Float::F16 => sys::GGML_TYPE_F16,
            Float::Bf16 => sys::GGML_TYPE_BF16,
        };
        // SAFETY: the arena has room for one tensor without data, and is freed after that is copied.
        unsafe {
            let arena = sys::ggml_init(sys::ggml_init_params {
                mem_size: sys::ggml_tensor_overhead(),
                mem_buffer: std::ptr::null_mut(),
                no_alloc: true,
            });
            let raw = sys::ggml_new_tensor_2d(arena, kind, tensor.columns.into(), tensor.rows.into());
            sys::gguf_add_tensor(self.0, sys::ggml_set_name(raw, name.as_ptr()));
            let size = sys::ggml_nbytes(raw);
            sys::ggml_free(arena);
            Ok(size as u64)
        }
    }

    fn alignment(&self) -> u64 {
        // SAFETY: the context is live.
        unsafe { sys::gguf_get_alignment(self.0) as u64 }
    }

    fn bytes(&self) -> Vec<u8> {
        // SAFETY: the buffer has the size that llama.cpp asks for.
        unsafe {
            let mut bytes = vec![0u8; sys::gguf_get_meta_size(self.0)];
            sys::gguf_get_meta_data(self.0, bytes.as_mut_ptr().cast());
            bytes
        }
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { sys::gguf_free(self.0) }
    }
}
