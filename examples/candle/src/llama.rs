//! A Llama-style transformer with the shape and tensor names of SmolLM2-135M.

use candle_core::{Result, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, Module, RmsNorm, VarBuilder};
use candle_nn::{embedding, linear_no_bias, rms_norm};

const VOCABULARY: usize = 49152;
const LAYERS: usize = 30;
const HEADS: usize = 9;
const KV_HEADS: usize = 3;
const HEAD: usize = 64;
const WIDTH: usize = HEADS * HEAD;
const MLP_WIDTH: usize = 1536;
const ROPE_BASE: f32 = 100_000.0;
const EPSILON: f64 = 1e-5;

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn load(weights: VarBuilder) -> Result<Self> {
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        Ok(Self {
            attention_norm: rms_norm(WIDTH, EPSILON, weights.pp("input_layernorm"))?,
            query: linear("self_attn.q_proj", WIDTH, WIDTH)?,
            key: linear("self_attn.k_proj", WIDTH, KV_HEADS * HEAD)?,
            value: linear("self_attn.v_proj", WIDTH, KV_HEADS * HEAD)?,
            output: linear("self_attn.o_proj", WIDTH, WIDTH)?,
            mlp_norm: rms_norm(WIDTH, EPSILON, weights.pp("post_attention_layernorm"))?,
            gate: linear("mlp.gate_proj", WIDTH, MLP_WIDTH)?,
            up: linear("mlp.up_proj", WIDTH, MLP_WIDTH)?,
            down: linear("mlp.down_proj", MLP_WIDTH, WIDTH)?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        (cos, sin): (&Tensor, &Tensor),
        cache: &mut ConcatKvCache,
    ) -> Result<Tensor> {
        let normed = self.attention_norm.forward(x)?;
        let heads = |linear: &Linear, count| linear.forward(&normed)?.reshape((1, count, 1, HEAD));
        let query = rope(&heads(&self.query, HEADS)?, cos, sin)?;
        let key = rope(&heads(&self.key, KV_HEADS)?, cos, sin)?;
        let (keys, values) = cache.append(&key, &heads(&self.value, KV_HEADS)?)?;

        // The queries that share a key head are the rows of one matrix.
        let query = query.reshape((1, KV_HEADS, HEADS / KV_HEADS, HEAD))?;
        let scores = (query.matmul(&keys.t()?)? / (HEAD as f64).sqrt())?;
        let attended = softmax_last_dim(&scores)?.matmul(&values)?.reshape((1, WIDTH))?;
        let x = (x + self.output.forward(&attended)?)?;

        let normed = self.mlp_norm.forward(&x)?;
        let hidden = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        x + self.down.forward(&hidden)?
    }
}

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
}

impl Llama {
    pub fn load(weights: VarBuilder, positions: usize) -> Result<Self> {
        let weights = weights.pp("model");
        let embedding = embedding(VOCABULARY, WIDTH, weights.pp("embed_tokens"))?;
        let layers = (0..LAYERS).map(|index| Layer::load(weights.pp("layers").pp(index)));
        let angles = (0..positions).flat_map(|position| {
            let frequency = |pair| ROPE_BASE.powf(-2.0 * pair as f32 / HEAD as f32);
            (0..HEAD / 2).map(move |pair| position as f32 * frequency(pair))
        });
        let angles = Tensor::from_vec(angles.collect(), (positions, HEAD / 2), weights.device())?;
        Ok(Self {
            head: Linear::new(embedding.embeddings().clone(), None),
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(WIDTH, EPSILON, weights.pp("norm"))?,
            cos: angles.cos()?,
            sin: angles.sin()?,
        })
    }

    /// Empty keys and values for each layer, which grow by one position at every step.
    pub fn new_cache(&self) -> Vec<ConcatKvCache> {
        self.layers.iter().map(|_| ConcatKvCache::new(2)).collect()
    }

    /// The logits of the token that follows `token`.
    pub fn forward(
        &self,
        token: u32,
        position: usize,
        cache: &mut [ConcatKvCache],
    ) -> Result<Tensor> {
        let (cos, sin) = (self.cos.narrow(0, position, 1)?, self.sin.narrow(0, position, 1)?);
        let mut x = self.embedding.forward(&Tensor::new(&[token], self.cos.device())?)?;
        for (layer, cache) in self.layers.iter().zip(cache) {
            x = layer.forward(&x, (&cos, &sin), cache)?;
        }
        self.head.forward(&self.norm.forward(&x)?)?.squeeze(0)
    }
}
