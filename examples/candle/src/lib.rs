//! Decodes greedily at batch 1, and prints the tokens and the time of a warm step.
//!
//! The two programs in `bin` run this same code. Each takes the path of SmolLM2-135M's
//! `model.safetensors`, and without one uses seeded random weights.

mod llama;
mod weights;

use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, Instant};

use candle_core::{DType, Device};
use candle_nn::VarBuilder;

use llama::Llama;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// "Once upon a time"
const PROMPT: [u32; 4] = [6403, 1980, 253, 655];
const STEPS: usize = 100;

#[derive(Debug, PartialEq)]
struct Output {
    /// The prompt's continuation.
    tokens: Vec<u32>,
    /// A hash of the last step's logits. They depend on the whole cache, so they show a wrong bit
    /// that changes no token.
    last_logits: u64,
}

/// Returns the output, and the median time of a step.
fn generate(model: &Llama) -> Result<(Output, Duration)> {
    let mut cache = model.new_cache();
    let (mut tokens, mut times) = (PROMPT.to_vec(), Vec::new());
    let mut hasher = DefaultHasher::new();
    for position in 0..STEPS {
        let start = Instant::now();
        let logits = model.forward(tokens[position], position, &mut cache)?;
        let next = logits.argmax(0)?.to_scalar()?;
        times.push(start.elapsed());
        if position + 1 == tokens.len() {
            tokens.push(next);
        }
        if position + 1 == STEPS {
            logits.to_vec1::<f32>()?.iter().for_each(|logit| hasher.write_u32(logit.to_bits()));
        }
    }
    times.sort();
    let output = Output { tokens: tokens.split_off(PROMPT.len()), last_logits: hasher.finish() };
    Ok((output, times[STEPS / 2]))
}

/// Loads the model, and decodes once to warm up and once for the figures.
pub fn run(device: Device) -> Result<()> {
    let weights = match std::env::args_os().nth(1) {
        Some(path) => {
            let file = std::fs::read(&path).map_err(|e| format!("{}: {e}", path.display()))?;
            VarBuilder::from_buffered_safetensors(file, DType::F32, &device)?
        }
        None => VarBuilder::from_backend(Box::new(weights::Seeded), DType::F32, device),
    };
    let model = Llama::load(weights, STEPS)?;

    let (cold, _) = generate(&model)?;
    let (warm, step) = generate(&model)?;
    if warm != cold {
        return Err(format!("two passes differ: {cold:?} and {warm:?}").into());
    }
    println!("tokens={:?}", warm.tokens);
    println!("last_logits={:016x}", warm.last_logits);
    println!("step_us={:.1}", step.as_secs_f64() * 1e6);
    Ok(())
}
