//! The rules on a request's settings: output limit, sampling, stop sequences, effort and thinking.

use super::{Context, Rules, Verdict, ensure};
use crate::{ClaudeModel, Effort, Feature, Request, Thinking, ToolChoice};

const MAX_STOP_SEQUENCE_CHARS: usize = 2500;
const MAX_USER_ID_CHARS: usize = 512;

pub(super) fn check(request: &Request, context: &Context, rules: Rules) -> Verdict {
    sampling_ranges(request)?;
    if let Some(model) = rules.model() {
        output_limit(request, model)?;
        sampling_support(request, model)?;
        thinking_support(request, model)?;
        effort_support(request, model)?;
    }
    if !rules.is_local() {
        thinking_conflicts(request)?;
    }
    thinking_budget(request, context)?;
    cache_warming(request)?;
    stop_sequences(request.stop_sequences())?;
    request.user_id().map_or(Ok(()), user_id)
}

fn sampling_ranges(request: &Request) -> Verdict {
    for (name, value) in [("temperature", request.temperature), ("top_p", request.top_p)] {
        ensure(value.is_none_or(|value| (0.0..=1.0).contains(&value)), format_args!("{name}: range: 0..1"))?;
    }
    Ok(())
}

fn output_limit(request: &Request, model: &ClaudeModel) -> Verdict {
    let (asked, limit, id) = (request.max_tokens.unwrap_or(0), model.max_output_tokens, &model.id);
    ensure(
        asked <= limit,
        format_args!(
            "max_tokens: {asked} > {limit}, which is the maximum allowed number of output tokens for {id}"
        ),
    )
}

fn sampling_support(request: &Request, model: &ClaudeModel) -> Verdict {
    if model.has(Feature::Sampling) {
        return ensure(
            request.temperature.is_none() || request.top_p.is_none(),
            "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
        );
    }
    ensure(request.temperature.is_none_or(|it| it == 1.0), "`temperature` is deprecated for this model.")?;
    ensure(request.top_p.is_none(), "`top_p` is deprecated for this model.")?;
    ensure(request.top_k.is_none_or(|it| it == -1), "`top_k` is deprecated for this model.")
}

fn thinking_support(request: &Request, model: &ClaudeModel) -> Verdict {
    let Some(thinking) = &request.thinking else { return Ok(()) };
    let kind = thinking.tag();
    let supported = model.thinking.iter().any(|it| it == kind);
    match thinking {
        Thinking::Adaptive { .. } => ensure(supported, "adaptive thinking is not supported on this model"),
        Thinking::BetweenTools { .. } => {
            ensure(supported, r#""thinking.type.between_tools" is not supported for this model."#)
        }
        _ => ensure(
            supported,
            format_args!(
                "\"thinking.type.{kind}\" is not supported for this model. Use \
                 \"thinking.type.adaptive\" and \"output_config.effort\" to control thinking behavior."
            ),
        ),
    }
}

fn effort_support(request: &Request, model: &ClaudeModel) -> Verdict {
    let Some(effort) = request.effort() else { return Ok(()) };
    ensure(!model.efforts.is_empty(), "This model does not support the effort parameter.")?;
    let mut levels: Vec<_> = model.efforts.iter().map(Effort::as_str).collect();
    levels.sort_unstable();
    ensure(
        model.efforts.contains(effort),
        format_args!(
            "This model does not support effort level '{effort}'. Supported levels: {}.",
            levels.join(", ")
        ),
    )?;
    ensure(
        model.has(Feature::TopEffortWithoutThinking)
            || !matches!(effort, Effort::XHigh | Effort::Max)
            || request.thinking.as_ref().is_none_or(Thinking::is_on),
        format_args!(
            "output_config.effort '{effort}' is not supported when thinking is disabled on this model. \
             Use effort 'high' or below, or adaptive thinking."
        ),
    )
}

fn thinking_conflicts(request: &Request) -> Verdict {
    let Some(thinking) = request.thinking.as_ref().filter(|thinking| thinking.is_on()) else { return Ok(()) };
    ensure(
        thinking.budget().is_none() || !forces_a_tool(request),
        "Thinking may not be enabled when tool_choice forces tool use.",
    )?;
    let when = "when thinking is enabled or in adaptive mode";
    ensure(
        request.temperature.is_none_or(|it| it == 1.0),
        format_args!("`temperature` may only be set to 1 {when}"),
    )?;
    ensure(request.top_k.is_none(), format_args!("`top_k` must be unset {when}"))?;
    ensure(
        request.top_p.is_none_or(|it| it >= 0.95),
        format_args!("`top_p` must be at least 0.95 or unset {when}"),
    )
}

fn thinking_budget(request: &Request, context: &Context) -> Verdict {
    let budget = request.thinking.as_ref().and_then(Thinking::budget);
    ensure(
        budget.zip(request.max_tokens).is_none_or(|(budget, max_tokens)| budget < max_tokens)
            || context.betas.contains("interleaved-thinking-2025-05-14"),
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
    )
}

/// `max_tokens: 0` only warms the cache, so it goes with nothing that demands output.
fn cache_warming(request: &Request) -> Verdict {
    let demands = [
        ("stream", request.is_streamed()),
        ("thinking.budget_tokens", request.thinking.as_ref().and_then(Thinking::budget).is_some()),
        ("output_config.format", request.output_schema().is_some()),
        ("a tool_choice that forces tool use", forces_a_tool(request)),
    ];
    demands.into_iter().try_for_each(|(what, demanded)| {
        ensure(
            request.max_tokens != Some(0) || !demanded,
            format_args!("max_tokens: 0 cannot be used with {what}."),
        )
    })
}

fn stop_sequences(sequences: &[String]) -> Verdict {
    ensure(
        sequences.iter().all(|sequence| !sequence.trim().is_empty()),
        "stop_sequences: each stop sequence must contain non-whitespace",
    )?;
    let chars: usize = sequences.iter().map(|sequence| sequence.chars().count()).sum();
    ensure(chars <= MAX_STOP_SEQUENCE_CHARS, "stop_sequences: total length: 0..2,500")
}

fn user_id(id: &str) -> Verdict {
    ensure(
        id.chars().count() <= MAX_USER_ID_CHARS,
        format_args!("metadata.user_id: String should have at most {MAX_USER_ID_CHARS} characters"),
    )?;
    let is_address = id.split_once('@').is_some_and(|(name, host)| {
        let mut labels = host.split(|char: char| !char.is_alphanumeric() && !"-.".contains(char));
        !name.is_empty() && labels.next().is_some_and(|domain| domain.trim_matches('.').contains('.'))
    });
    ensure(
        !is_address,
        "metadata.user_id: user_id appears to contain an email address. Send an opaque id or a hash.",
    )
}

fn forces_a_tool(request: &Request) -> bool {
    request.tool_choice.as_ref().is_some_and(ToolChoice::is_forced)
}
