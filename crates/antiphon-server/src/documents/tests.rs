use serde_json::json;

use super::*;

fn flattened(content: Value) -> Result<Value, String> {
    let body = json!({"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": content}]});
    let mut request = serde_json::from_value(body).unwrap();
    Documents::default().flatten(&mut request, "default").map_err(|error| error.message)?;
    Ok(json!(request.messages[0].content))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn pdf(content: &str) -> Value {
    let data = pdf::tests::plain(&[content]);
    json!({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}})
}

#[test]
fn each_kind_becomes_one_text_block_with_its_marker() {
    let marker = json!({"type": "ephemeral", "ttl": "1h"});
    let found = json!({"type": "search_result", "source": "wiki", "title": "Tides", "content": [text("High"), text("Low")]});
    let content = json!([
        {"type": "tool_result", "tool_use_id": "a", "content": [found, text("More")], "cache_control": marker},
        {
            "type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Six\n"},
            "title": "Hours", "context": "Old", "citations": {"enabled": false}, "cache_control": marker,
        },
        {"type": "document", "source": {"type": "content", "content": "Seven"}},
        pdf("BT /F 9 Tf (Eight) Tj ET"),
    ]);
    let found = "<search_result>\n<source>wiki</source>\n<title>Tides</title>\nHigh\n\nLow\n</search_result>";
    let hours = "<document>\n<title>Hours</title>\n<context>Old</context>\nSix\n</document>";
    let expected = json!([
        {"type": "tool_result", "tool_use_id": "a", "content": [text(found), text("More")], "cache_control": marker},
        {"type": "text", "text": hours, "cache_control": marker},
        text("<document>\nSeven\n</document>"),
        text("<document>\n[Page 1]\nEight\n</document>"),
    ]);
    assert_eq!(flattened(content), Ok(expected));
}

#[test]
fn what_cannot_be_text_is_refused_with_its_path() {
    let cited = json!({"type": "search_result", "source": "a", "title": "b", "content": [], "citations": {"enabled": true}});
    let link = json!({"type": "url", "url": "https://example.com/a"});
    let picture = json!({"type": "content", "content": [text("a"), {"type": "image", "source": link}]});
    for (block, start) in [
        (
            json!({"type": "tool_result", "tool_use_id": "a", "content": [cited]}),
            "content.0.citations: This model cannot",
        ),
        (json!({"type": "document", "source": link}), "source: This server fetches no `url`"),
        (
            json!({"type": "document", "source": picture}),
            "source.content.1: This model reads a document as text",
        ),
        (pdf(""), "source: The PDF has no text layer"),
    ] {
        let message = flattened(json!([text("Hi"), block])).unwrap_err();
        assert!(message.starts_with(&format!("messages.0.content.1.{start}")), "{message}");
    }
}
