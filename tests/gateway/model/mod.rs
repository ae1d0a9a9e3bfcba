//! Seeded random sequences of requests, each checked against a [reference model](reference) of one queue.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `MODEL_SEED` | The first seed. |
//! | `MODEL_SECONDS` | Goes on to further seeds for this long. |
//! | `MODEL_STEPS` | Takes only some kinds of step: the starts of their names, as in `Publish;Pull(;Purge`. |
//! | `MODEL_BINARY` | Tests another build of the gateway. |

mod reference;
mod run;
mod steps;
mod system;

use std::{
    env,
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use futures_util::FutureExt;

use self::{
    run::Run,
    steps::Step,
    system::{Api, System, Variant},
};

const STEPS: usize = 60;
const MOST_SHRINKING_RUNS: usize = 40;

/// Returns the failure's text, and how many of the steps had begun.
async fn attempt(system: &mut Option<System>, variant: Variant, steps: &[Step]) -> Option<(String, usize)> {
    // A failure can leave a gateway in any state.
    let mut fresh = match system.take() {
        Some(system) => system,
        None => System::start(variant).await,
    };
    let mut begun = 0;
    let run = async {
        let mut run = Run::begin(&mut fresh).await;
        for step in steps {
            begun += 1;
            run.take(step).await;
        }
        run.finish().await;
    };
    let Err(panic) = AssertUnwindSafe(run).catch_unwind().await else {
        *system = Some(fresh);
        return None;
    };
    Some((panic.downcast_ref::<String>().cloned().unwrap_or_default(), begun))
}

/// Leaves out ever smaller parts for as long as the rest still fails.
async fn shrink(variant: Variant, mut steps: Vec<Step>, mut failure: String) -> (Vec<Step>, String) {
    let (mut system, mut part, mut at) = (None, steps.len().div_ceil(2), 0);
    for _ in 0..MOST_SHRINKING_RUNS {
        if at >= steps.len() {
            (part, at) = (part / 2, 0);
        }
        if part == 0 {
            break;
        }
        let mut shorter = steps.clone();
        shorter.drain(at..steps.len().min(at + part));
        match attempt(&mut system, variant, &shorter).await {
            Some((text, begun)) => (steps, failure) = (shorter[..begun].to_vec(), text),
            None => at += part,
        }
    }
    (steps, failure)
}

async fn check(api: Api, is_ordered: bool, gateways: usize) {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (variant, first) = (Variant { api, is_ordered, gateways }, number("MODEL_SEED").unwrap_or(1));
    let (end, mut system) = (Instant::now() + Duration::from_secs(number("MODEL_SECONDS").unwrap_or(0)), None);
    let kinds = env::var("MODEL_STEPS").unwrap_or_default();
    let is_wanted = |step: &Step| kinds.split(';').any(|kind| format!("{:?}", step.action).starts_with(kind));
    for seed in (first..).take_while(|seed| *seed == first || Instant::now() < end) {
        let steps = Vec::from_iter(steps::generate(seed, variant).take(1000 * STEPS).filter(is_wanted).take(STEPS));
        if let Some((failure, begun)) = attempt(&mut system, variant, &steps).await {
            eprintln!("{variant:?} fails with MODEL_SEED={seed} at step {begun}: {failure}");
            let (steps, failure) = shrink(variant, steps[..begun].to_vec(), failure).await;
            panic!("{variant:?} fails with MODEL_SEED={seed}: {failure}\nThe shortest sequence found: {steps:?}");
        }
        eprintln!("{variant:?} agrees with the model for seed {seed}");
    }
}

macro_rules! variants {
    ($($name:ident: $api:ident, $is_ordered:literal, $gateways:literal;)*) => {$(
        #[tokio::test]
        async fn $name() {
            check(Api::$api, $is_ordered, $gateways).await;
        }
    )*};
}

variants! {
    a_plain_queue_agrees_with_the_model: Native, false, 1;
    a_plain_queue_on_three_replicas_agrees_with_the_model: Native, false, 3;
    an_ordered_queue_agrees_with_the_model: Native, true, 1;
    an_ordered_queue_on_three_replicas_agrees_with_the_model: Native, true, 3;
    an_sqs_queue_agrees_with_the_model: Sqs, false, 1;
    an_sqs_queue_on_three_replicas_agrees_with_the_model: Sqs, false, 3;
    a_fifo_queue_agrees_with_the_model: Sqs, true, 1;
    a_fifo_queue_on_three_replicas_agrees_with_the_model: Sqs, true, 3;
}
