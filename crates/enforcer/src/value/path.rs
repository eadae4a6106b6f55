//! The values of `exec` and `open`.

use super::Value;

/// A key holds 256 bytes, with its tag and a final NUL.
const MAX_PATH_BYTES: usize = 254;

pub(super) fn parse(text: &str) -> Result<Value, &'static str> {
    let path = text.trim();
    let directory = path.strip_suffix('*').filter(|it| it.ends_with('/'));
    match directory {
        _ if text == "*" => Ok(Value::All),
        _ if path == "*" => Err("* must stand alone, without spaces"),
        _ if !path.starts_with('/') => Err("a path must be absolute"),
        _ if path.contains('\0') => Err("a path cannot hold NUL"),
        _ if path.len() > MAX_PATH_BYTES => {
            Err("a path is at most 254 bytes; deny or allow a directory above it with /*")
        }
        _ if directory.unwrap_or(path).contains('*') => Err("* can only end a directory, as in /dir/*"),
        Some(directory) => Ok(Value::Below(directory.to_owned())),
        None if path.ends_with('/') => Err("a path cannot end in /; write /dir/* for what is below it"),
        None => Ok(Value::Path(path.to_owned())),
    }
}
