//! Random weights that are the same in every run.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;

/// Gives each norm ones, and each matrix uniform numbers that are seeded by its name.
pub struct Seeded;

impl SimpleBackend for Seeded {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, to: &Device) -> Result<Tensor> {
        let &[rows, columns] = shape.dims() else {
            return Tensor::ones(shape, dtype, to);
        };
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let mut state = hasher.finish();
        // A product with such a matrix keeps its input's variance.
        let scale = (3.0 / columns as f32).sqrt() / i32::MAX as f32;
        let values = (0..rows * columns).map(|_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 32) as i32 as f32 * scale
        });
        Tensor::from_vec(values.collect(), shape, to)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("random weights for {name} need a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
