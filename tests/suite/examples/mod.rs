//! Examples, compiled in so that they run on both back ends.

mod data_parallel;
mod experts;
mod gradient_step;
mod own_kernel;
mod transformer;
