//! Finds a small set of faults with which a seed still fails.

/// Leaves out ever smaller groups of faults, until the run passes without any single one of the rest.
pub fn shrink<E>(
    mut faults: Vec<usize>,
    mut still_fails: impl FnMut(&[usize]) -> Result<bool, E>,
) -> Result<Vec<usize>, E> {
    let mut group = faults.len();
    while group > 0 {
        let before = faults.len();
        let mut end = before;
        while end > 0 {
            let start = end.saturating_sub(group);
            let fewer = [&faults[..start], &faults[end..]].concat();
            if still_fails(&fewer)? {
                faults = fewer;
            }
            end = start;
        }
        if group > 1 || faults.len() == before {
            group /= 2;
        }
    }
    Ok(faults)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_faults_that_are_needed_are_left() {
        for needed in [&[][..], &[0], &[3, 17], &[5, 6, 19]] {
            let fails = |faults: &[usize]| Ok::<_, ()>(needed.iter().all(|fault| faults.contains(fault)));
            assert_eq!(shrink(Vec::from_iter(0..20), fails).unwrap(), needed);
        }
    }
}
