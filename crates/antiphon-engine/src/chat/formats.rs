//! JSON Schema's string formats.
//!
//! llguidance enforces the same ten inside JSON, but does not share its patterns, and some families
//! write strings bare. Each pattern here matches only valid strings, though not every exotic one.

const DATE: &str = concat!(
    "(?:[1-9][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)",
    "|(?:0[13578]|1[02])-31)|(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|2000)-02-29)",
);
const TIME: &str =
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const DURATION_TIME: &str = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)";
const DURATION_DATE: &str = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)";
const LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?";
const MAILBOX: &str = "[a-zA-Z0-9_%+'-]";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const GROUP: &str = "[0-9a-fA-F]{1,4}";
const URI_CHARACTER: &str = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})";

/// The pattern of a format that can be enforced.
pub(super) fn pattern(format: &str) -> Option<String> {
    let host = format!(r"{LABEL}(?:\.{LABEL}){{0,5}}");
    Some(match format {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => format!("P(?:[0-9]+W|{DURATION_TIME}|{DURATION_DATE}(?:{DURATION_TIME})?)"),
        "email" => format!(r"{MAILBOX}{{1,30}}(?:\.{MAILBOX}{{1,16}}){{0,2}}@{host}"),
        "hostname" => host,
        "ipv4" => format!(r"{OCTET}(?:\.{OCTET}){{3}}"),
        "ipv6" => {
            let up_to = |count: usize| match count {
                0 => String::new(),
                _ => format!("(?:{GROUP}(?::{GROUP}){{0,{}}})?", count - 1),
            };
            let shortened: String =
                (0..8).map(|left| format!("|{}::{}", up_to(left), up_to(7 - left))).collect();
            format!("{GROUP}(?::{GROUP}){{7}}{shortened}")
        }
        "uuid" => "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".to_owned(),
        "uri" => {
            let (path, rest) = (format!("(?:/{URI_CHARACTER}*)*"), format!("(?:{URI_CHARACTER}|[/?])*"));
            let authority = r"//[a-zA-Z0-9._~-]*(?::[0-9]{1,5})?";
            format!(r"[a-z][a-z0-9+.-]*:(?:{authority}|{URI_CHARACTER}+){path}(?:\?{rest})?(?:#{rest})?")
        }
        _ => return None,
    })
}

/// Whether the standard defines a format. Others, such as `int32`, are annotations.
pub(super) fn is_standard(format: &str) -> bool {
    const OTHERS: &str = "idn-email idn-hostname uri-reference iri iri-reference uri-template json-pointer relative-json-pointer regex";
    pattern(format).is_some() || OTHERS.split(' ').any(|other| other == format)
}
