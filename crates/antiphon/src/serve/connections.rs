//! How many connections the process has file descriptors for.

/// The limit to serve with: `wanted`, unless the system allows fewer.
#[cfg(unix)]
pub fn make_room(wanted: usize) -> usize {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    /// For files, the stores, and the connections that are being refused.
    const SPARE: u64 = 256;
    /// The caller's socket, and one to an upstream.
    const EACH: u64 = 2;

    let needed = (wanted as u64).saturating_mul(EACH).saturating_add(SPARE);
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let (current, raised) = (current.unwrap_or(u64::MAX), needed.min(maximum.unwrap_or(u64::MAX)));
    let is_raised =
        raised > current && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
    let granted = if is_raised { raised } else { current };
    if granted >= needed {
        return wanted;
    }
    let possible = granted.saturating_sub(SPARE).max(granted / 4) / EACH;
    tracing::warn!(
        "accepting {possible} connections: {wanted} need `ulimit -n {needed}`, and it is {granted}"
    );
    possible as usize
}

#[cfg(not(unix))]
pub fn make_room(wanted: usize) -> usize {
    wanted
}
