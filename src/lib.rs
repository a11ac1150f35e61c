//! A stream-ordered CUDA memory pool for cudarc.
