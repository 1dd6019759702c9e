//! Compiles the shim against the very ggml that `llama-cpp-sys-2` built.

use std::env;
use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/hook/shim.cpp");
    if env::var("CARGO_CFG_TARGET_ARCH")? != "x86_64" {
        return Ok(());
    }
    // The headers for extra buffer types are not installed, but CMake knows where the sources are.
    let cache =
        std::fs::read_to_string(Path::new(&env::var("DEP_LLAMA_ROOT")?).join("build/CMakeCache.txt"))?;
    let sources = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    let ggml = Path::new(sources.ok_or("llama.cpp's CMake cache does not name its sources")?).join("ggml");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .includes(["include", "src", "src/ggml-cpu"].map(|folder| ggml.join(folder)))
        .file("src/hook/shim.cpp")
        .compile("antiphon_shim");
    Ok(())
}
