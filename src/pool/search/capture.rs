//! Pages of the least size for a capture alone. Finished pages move there before the pool grows.

use super::pages::finished_pages;
use super::request::Search;
use crate::error::Result;
use crate::placement::{Span, align_up};
use crate::pool::core::Core;
use crate::pool::stock::Stock;
use crate::space::{PageSizes, Zone, refuses_addresses};

/// A block that a capture has no room for.
#[derive(Clone, Copy)]
pub struct Growth {
    /// The free end of the capture's last pages, which may be empty.
    pub tail: Option<Span>,
    pub len: u64,
    pub align: u64,
}

/// Returns pages that hold the block, alone or together with the tail. `None` if that would need a
/// wait, or if the pool maps no pages. The request then has to take the usual way.
pub fn pages_for_capture(core: &Core, size: u64, growth: Growth) -> Result<Option<Span>> {
    let stock = &mut *core.stock();
    stock.check_awake()?;
    let mut search = Search::new(core, &core.arenas.host, stock, (size, growth.len, growth.align));
    let room = search.measure_room(stock)?.preferred.max(stock.held());
    if stock.space.granularity().is_none() || growth.len.max(growth.align) > room {
        return Ok(None);
    }
    let target = match addresses(stock, growth) {
        Err(error) if refuses_addresses(&error) => None,
        target => target?,
    };
    let Some(target) = target else { return Ok(None) };
    search.poll_for_pages(stock, target.len)?;
    let mapped = finished_pages(stock, target.len).and_then(|moving| {
        let moved: u64 = moving.iter().map(|page| page.len).sum();
        if stock.held() + target.len - moved > room {
            return Ok(None);
        }
        stock.space.map(&[target], &moving, PageSizes::default()).map(|()| Some(moving))
    });
    let moving = match mapped {
        Err(error) if error.is_refusal() => None,
        moving => moving?,
    };
    let Some(moving) = moving else { return Ok(None) };
    moving.into_iter().for_each(|old| stock.retire(old));
    stock.space.sweep().unwrap_or_else(|error| core.driver.report(error));
    stock.peak_live = search.peak_live;
    Ok(Some(target))
}

/// The addresses right after the tail, or else those in the middle of the widest gap, where both the
/// capture and its neighbour below can grow.
fn addresses(stock: &mut Stock, Growth { tail, len, align }: Growth) -> Result<Option<Span>> {
    let page = stock.least_unit();
    let gaps = stock.space.gaps(Zone::Large, 2 * (len + align + 2 * page), stock.most_held)?;
    let after =
        |tail: Span| Span::between(tail.end(), align_up(align_up(tail.start, align) + len, page));
    let in_place = tail.map(after).filter(|&target| gaps.iter().any(|gap| gap.contains(target)));
    Ok(in_place.or_else(|| {
        let widest = gaps.iter().max_by_key(|gap| gap.len)?;
        Some(Span::new(
            align_up(widest.start + widest.len / 2, align.max(page)),
            align_up(len, page),
        ))
    }))
}
