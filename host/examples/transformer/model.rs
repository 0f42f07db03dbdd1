//! A transformer of one layer that predicts the next character, with its backward pass, on the host.

/// Upper and lower case share a token.
pub const TOKENS: usize = 64;
pub const CONTEXT: usize = 16;
const WIDTH: usize = 32;
const HIDDEN: usize = 64;

/// The rows and columns of each tensor, in the order of the forward pass. One row holds a norm's gains.
pub const SHAPES: [(usize, usize); 12] = [
    (TOKENS, WIDTH),
    (CONTEXT, WIDTH),
    (1, WIDTH),
    (WIDTH, WIDTH),
    (WIDTH, WIDTH),
    (WIDTH, WIDTH),
    (WIDTH, WIDTH),
    (1, WIDTH),
    (WIDTH, HIDDEN),
    (HIDDEN, WIDTH),
    (1, WIDTH),
    (WIDTH, TOKENS),
];

/// The values of each of those.
pub type Tensors = Vec<Vec<f32>>;

/// Row by row.
#[derive(Clone)]
struct Matrix {
    columns: usize,
    values: Vec<f32>,
}

pub fn tokens(text: &str) -> Vec<usize> {
    let words = Vec::from_iter(text.split_whitespace());
    words.join(" ").bytes().map(|byte| usize::from(byte.to_ascii_uppercase()) % TOKENS).collect()
}

pub fn first_weights() -> Tensors {
    let mut rng = fastrand::Rng::with_seed(0);
    SHAPES
        .map(|(rows, columns)| {
            (0..rows * columns)
                .map(|_| if rows == 1 { 1.0 } else { 0.3 * (rng.f32() - 0.5) })
                .collect()
        })
        .into()
}

/// The mean cross-entropy of the last [`CONTEXT`] tokens of a `sample`, which has one more, and its gradients.
pub fn loss_and_gradients(weights: &[Vec<f32>], sample: &[usize]) -> (f32, Tensors) {
    let [
        embedding,
        positions,
        gains_1,
        to_query,
        to_key,
        to_value,
        project,
        gains_2,
        up,
        down,
        gains_3,
        head,
    ] = &std::array::from_fn(|at| Matrix { columns: SHAPES[at].1, values: weights[at].clone() });
    let one_hot = |tokens: &[usize]| {
        Matrix::of(CONTEXT, TOKENS, |row, token| f32::from(tokens[row] == token))
    };
    let (inputs, targets, damping) =
        (one_hot(sample), one_hot(&sample[1..]), (WIDTH as f32).sqrt().recip());

    let first = inputs.times(embedding).plus(positions);
    let normed_1 = first.normed(gains_1);
    let [query, key, value] = [to_query, to_key, to_value].map(|weights| normed_1.times(weights));
    let scores = query.times(&key.transposed());
    let attention = scores
        .map(|row, column, score| if column <= row { score * damping } else { f32::MIN })
        .softmax();
    let attended = attention.times(&value);
    let second = first.plus(&attended.times(project));
    let normed_2 = second.normed(gains_2);
    let hidden = normed_2.times(up).map(|_, _, value| value.max(0.0));
    let third = second.plus(&hidden.times(down));
    let normed_3 = third.normed(gains_3);
    let chances = normed_3.times(head).softmax();
    let loss = (0..CONTEXT).map(|row| -chances.at(row, sample[row + 1]).ln()).sum::<f32>()
        / CONTEXT as f32;

    let d_logits =
        chances.map(|row, token, chance| (chance - targets.at(row, token)) / CONTEXT as f32);
    let (d_normed, d_head) = normed_3.back_times(head, &d_logits);
    let (d_third, d_gains_3) = third.back_normed(gains_3, &d_normed);
    let (d_hidden, d_down) = hidden.back_times(down, &d_third);
    let d_hidden =
        d_hidden.map(|row, column, d| if hidden.at(row, column) > 0.0 { d } else { 0.0 });
    let (d_normed, d_up) = normed_2.back_times(up, &d_hidden);
    let (d_branch, d_gains_2) = second.back_normed(gains_2, &d_normed);
    let d_second = d_third.plus(&d_branch);
    let (d_attended, d_project) = attended.back_times(project, &d_second);
    let (d_attention, d_value) = attention.back_times(&value, &d_attended);
    let means = attention.dot_rows(&d_attention);
    let d_scores =
        d_attention.map(|row, column, d| attention.at(row, column) * (d - means[row]) * damping);
    let (d_query, d_key) = query.back_times(&key.transposed(), &d_scores);
    let [(a, d_to_query), (b, d_to_key), (c, d_to_value)] =
        [(to_query, d_query), (to_key, d_key.transposed()), (to_value, d_value)]
            .map(|(weights, d)| normed_1.back_times(weights, &d));
    let (d_branch, d_gains_1) = first.back_normed(gains_1, &a.plus(&b).plus(&c));
    let d_first = d_second.plus(&d_branch);
    let d_embedding = inputs.transposed().times(&d_first);
    let all = [
        d_embedding,
        d_first,
        d_gains_1,
        d_to_query,
        d_to_key,
        d_to_value,
        d_project,
        d_gains_2,
        d_up,
        d_down,
        d_gains_3,
        d_head,
    ];
    (loss, all.map(|gradient| gradient.values).into())
}

impl Matrix {
    fn of(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32) -> Self {
        Self {
            columns,
            values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect(),
        }
    }

    fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.columns + column]
    }

    fn map(&self, value: impl Fn(usize, usize, f32) -> f32) -> Self {
        Self::of(self.rows(), self.columns, |row, column| value(row, column, self.at(row, column)))
    }

    fn plus(&self, other: &Self) -> Self {
        self.map(|row, column, value| value + other.at(row, column))
    }

    fn transposed(&self) -> Self {
        Self::of(self.columns, self.rows(), |row, column| self.at(column, row))
    }

    fn times(&self, other: &Self) -> Self {
        Self::of(self.rows(), other.columns, |row, column| {
            (0..self.columns).map(|k| self.at(row, k) * other.at(k, column)).sum()
        })
    }

    fn dot_rows(&self, other: &Self) -> Vec<f32> {
        (0..self.rows())
            .map(|row| (0..self.columns).map(|k| self.at(row, k) * other.at(row, k)).sum())
            .collect()
    }

    fn softmax(&self) -> Self {
        let of_rows = |all: &Self, fold: fn(f32, f32) -> f32| {
            Vec::from_iter(
                all.values.chunks(all.columns).flat_map(|row| row.iter().copied().reduce(fold)),
            )
        };
        let peaks = of_rows(self, f32::max);
        let powers = self.map(|row, _, value| (value - peaks[row]).exp());
        let sums = of_rows(&powers, |a, b| a + b);
        powers.map(|row, _, power| power / sums[row])
    }

    /// Each row's root mean square.
    fn sizes(&self) -> Vec<f32> {
        self.dot_rows(self)
            .into_iter()
            .map(|squares| (squares / self.columns as f32 + 1e-5).sqrt())
            .collect()
    }

    fn normed(&self, gains: &Self) -> Self {
        let sizes = self.sizes();
        self.map(|row, column, value| value / sizes[row] * gains.values[column])
    }

    /// The gradients of both factors, from that of their product.
    fn back_times(&self, other: &Self, gradient: &Self) -> (Self, Self) {
        (gradient.times(&other.transposed()), self.transposed().times(gradient))
    }

    /// The gradients of this and of the gains, from that of the norm's result.
    fn back_normed(&self, gains: &Self, gradient: &Self) -> (Self, Self) {
        let sizes = self.sizes();
        let unit = self.map(|row, _, value| value / sizes[row]);
        let d_unit = gradient.map(|_, column, d| d * gains.values[column]);
        let along = unit.dot_rows(&d_unit);
        let d_self = d_unit.map(|row, column, d| {
            (d - unit.at(row, column) * along[row] / self.columns as f32) / sizes[row]
        });
        let d_gain = |_, column| {
            (0..self.rows()).map(|row| unit.at(row, column) * gradient.at(row, column)).sum()
        };
        (d_self, Self::of(1, self.columns, d_gain))
    }
}
