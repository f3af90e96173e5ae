use super::*;
use crate::{Entry, Reason, Record, Timestamp};

fn activate(image: &MetadataImage, position: u64, term: u64, time: i64) -> MetadataImage {
    let records = vec![Record::ControllerChanged { id: NodeId(1), term, reason: Reason::Started }];
    let mut image = image.clone();
    image.apply(MetadataOffset(position), &Entry { time: Timestamp(time), records });
    image
}

fn advance(image: &MetadataImage, position: u64) -> MetadataImage {
    let mut image = image.clone();
    image.apply(MetadataOffset(position), &Entry::default());
    image
}

fn descent(image: &MetadataImage, applied: &MetadataImage) -> Descent {
    image.descent_from(applied.entry_id().unwrap())
}

#[test]
fn an_image_includes_its_ancestors_and_is_behind_its_descendants() {
    let mut images = vec![activate(&MetadataImage::default(), 2, 1, 100)];
    for step in 1..12 {
        let last = images.last().unwrap();
        let position = 2 + 2 * step;
        // Terms repeat, and the clock goes back.
        let next = if step % 3 == 0 {
            activate(last, position, 1 + step / 6, -(step as i64))
        } else {
            advance(last, position)
        };
        images.push(serde_json::from_str(&serde_json::to_string(&next).unwrap()).unwrap());
    }
    for image in &images {
        for applied in &images {
            let expected = if image.position >= applied.position { Descent::Includes } else { Descent::Behind };
            assert_eq!(descent(image, applied), expected);
        }
    }
}

#[test]
fn a_restored_log_has_diverged_once_it_passes_the_lost_entries() {
    let backup = advance(&activate(&MetadataImage::default(), 2, 1, 100), 10);
    let restored = advance(&activate(&backup, 12, 2, 900), 50);
    let lost = [advance(&backup, 11), advance(&backup, 30), advance(&activate(&backup, 12, 2, 200), 30)];
    for applied in &lost {
        assert_eq!(descent(&restored, applied), Descent::Diverged);
    }
    assert_eq!(descent(&restored, &backup), Descent::Includes);
}

#[test]
fn a_lineage_that_does_not_reach_back_raises_no_alarm() {
    let applied = activate(&MetadataImage::default(), 2, 1, 100);
    let later = activate(&applied, 4, 2, 200);
    let mut json = serde_json::to_value(&later).unwrap();
    json.as_object_mut().unwrap().remove("lineage").unwrap();
    let without: MetadataImage = serde_json::from_value(json).unwrap();
    assert_eq!(descent(&without, &applied), Descent::Unknown);
    assert_eq!(descent(&activate(&without, 6, 3, 300), &applied), Descent::Unknown);
    assert_eq!(descent(&activate(&without, 6, 3, 300), &later), Descent::Includes);

    let many = (0..Lineage::CAPACITY as u64).fold(later.clone(), |image, n| activate(&image, 6 + n, 3 + n, 0));
    assert_eq!((descent(&many, &applied), descent(&many, &later)), (Descent::Unknown, Descent::Includes));
}
