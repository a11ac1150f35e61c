//! Whose code a frame is in, as far as its path tells.

/// The first is the most telling.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Code {
    User,
    /// `<string>`. It is the user's under `python -c`, and otherwise generated, as a data class's methods are.
    Evaluated,
    Library,
    /// A step of autograd. The backward pass runs on a thread that has no Python frames.
    Backward,
    Native,
}

/// Parts of a path that show an installed or downloaded library, or a compiler's output.
const LIBRARY_PATHS: &str = "/site-packages/ /dist-packages/ .egg/ /Lib/ /.cache/ /huggingface/modules/ \
    /transformers_modules/ /diffusers_modules/ /torch/hub/ /torchinductor_ /torch/_ /pytorch/torch/ /torchvision/ \
    /torchaudio/ /src/transformers/ /src/diffusers/ /src/accelerate/ /src/peft/ /.cargo/registry/ /.cargo/git/ \
    /.rustup/ /rustc/";
/// PyTorch's own modules. A user's folder may be called `torch` too.
const TORCH_MODULES: &str = "amp ao autograd backends compiler cuda distributed distributions export fft func functional fx \
    hub jit library linalg masked multiprocessing nested nn onnx optim overrides profiler quantization random \
    serialization sparse special storage tensor testing utils";
const NATIVE_EXTENSIONS: &str = "c cc cpp cxx cu cuh h hh hpp hxx inc inl ipp tcc so dll s S";
/// The names that interactive shells and notebooks give to the user's input.
const INPUTS: [&str; 5] = ["<stdin", "<ipython-input", "<python-input", "<cell", "<command-"];

pub fn code_of(file: &str, function: &str) -> Code {
    let path = format!("/{}", file.replace('\\', "/"));
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_listed = |list: &str, word: &str| list.split(' ').any(|it| it == word);
    let after = |part| path.split(part).skip(1);
    let is_native = match name.rsplit_once('.') {
        Some((_, extension)) => is_listed(NATIVE_EXTENSIONS, extension) || name.contains(".so."),
        // The headers of C++'s own library have no extension.
        None => ["", "??"].contains(&file) || path.contains("/include/"),
    };
    // Python's own library is in a folder such as `lib/python3.12`.
    let has_version =
        |rest: &str| rest.starts_with(|it: char| it.is_ascii_digit()) && rest[1..].starts_with('.');
    let is_library = LIBRARY_PATHS.split(' ').any(|part| path.contains(part))
        || after("/lib/python").chain(after("/lib64/python")).any(has_version)
        || after("/torch/")
            .any(|rest| is_listed(TORCH_MODULES, rest.split(['/', '.']).next().unwrap_or(rest)))
        || (file.starts_with('<') && !INPUTS.iter().any(|input| file.starts_with(input)));
    match file {
        "<string>" => Code::Evaluated,
        _ if is_native && function.contains("Backward") => Code::Backward,
        _ if is_native => Code::Native,
        _ if is_library => Code::Library,
        _ => Code::User,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_code_is_told_from_libraries() {
        for (file, function, code) in [
            ("train.py", "step", Code::User),
            ("/home/a/torch/model.py", "forward", Code::User),
            ("<ipython-input-3-1f>", "<module>", Code::User),
            ("src/main.rs", "", Code::User),
            ("<stdin>", "<module>", Code::User),
            ("/opt/bin/train", "main", Code::User),
            ("/home/a/proj/lib/python/model.py", "main", Code::User),
            ("/home/a/proj/lib/python3/model.py", "main", Code::User),
            ("/home/a/include/so.py", "main", Code::User),
            ("<string>", "__init__", Code::Evaluated),
            ("<eval_with_key>.3", "forward", Code::Library),
            ("<__array_function__ internals>", "dot", Code::Library),
            ("/src/torch/functional.py", "einsum", Code::Library),
            ("/data/hf/modules/transformers_modules/x/modeling.py", "forward", Code::Library),
            ("/home/a/.cache/torch/hub/repo/model.py", "forward", Code::Library),
            ("/usr/include/c++/11/bits/vector.tcc", "push", Code::Native),
            ("/usr/include/c++/11/optional", "value", Code::Native),
            ("/usr/lib/libcudnn.so.9", "", Code::Native),
            ("/usr/lib/libcudart.so.13.0.48", "", Code::Native),
            ("/env/lib/python3.12/runpy.py", "_run_code", Code::Library),
            (r"C:\env\Lib\site-packages\timm\vit.py", "forward", Code::Library),
            ("torch/nn/modules/linear.py", "forward", Code::Library),
            ("<frozen runpy>", "_run_code", Code::Library),
            ("/home/a/.cargo/registry/src/x/candle/src/lib.rs", "", Code::Library),
            ("??", "torch::autograd::generated::MmBackward0::apply", Code::Backward),
            ("CUDACachingAllocator.cpp", "malloc", Code::Native),
            ("", "torch::unwind::unwind()", Code::Native),
        ] {
            assert!(code_of(file, function) == code, "{file}");
        }
    }
}
