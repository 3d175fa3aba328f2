"""GeoJSON against rasterio's rasteriser, and where QuPath's coordinates start."""

import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.features import rasterize
from rasterio.warp import transform_geom

import jt_stream as js
from jt_stream.analysis.regions import strongest_regions
from jt_stream.images.regions.shapes import shapes_mask
from jt_stream.images.transforms.resample import Nearest
from tests.image_files import whole, write_leica
from tests.scenes import GRID, UTM, land, write_scene

RING = shapely.Point(60.2, 50.1).buffer(40).difference(shapely.Point(55, 45).buffer(13))
PAIR = shapely.MultiPolygon(
    [shapely.box(120, 10, 150, 30), shapely.Polygon([(130, 50), (230, 60.3), (140, 90)])]
)
INNER = shapely.box(75, 40, 85, 60)


def feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry.__geo_interface__, "properties": properties}


def annotation(geometry, name):
    return feature(geometry, objectType="annotation", classification={"name": name})


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "a.geojson").write_text(json.dumps(content), "utf-8-sig")
        return tmp_path / "a.geojson"

    return save


@pytest.fixture
def plain(tmp_path):
    np.save(tmp_path / "a.npy", land(0)[0])
    return js.open_image(tmp_path / "a.npy")


@pytest.mark.parametrize("collected", [True, False])
def test_labels_have_holes_parts_and_classes(collected, plain, saved):
    derived = feature(
        INNER, objectType="annotation", classification={"names": ["Tumor", "Positive"]}
    )
    cell = feature(shapely.box(0, 0, 9, 9), objectType="detection")
    derived["type"] = "FEATURE"
    features = [derived, annotation(RING, "Tumor"), annotation(PAIR, "Stroma"), cell]
    path = saved({"type": "FeatureCollection", "features": features} if collected else features)
    labels, want = (
        js.open_image(path, like=plain),
        rasterize([(RING, 2), (PAIR, 1), (INNER, 3)], (96, 200)),
    )
    np.testing.assert_array_equal(whole(labels)[0], want)
    np.testing.assert_array_equal(labels.read(31, 47, 50, 99)[0], want[31:81, 47:146])


def test_a_mask_takes_the_classes_asked_for_and_cuts_out_ignore(plain, saved):
    hair = shapely.box(160.1, 5, 160.3, 20)
    shapes = {"Tumor: Positive": shapely.box(60, 30, 100, 70), "Ignore*": INNER, "Stroma": hair}
    path = saved([annotation(shape, name) for name, shape in shapes.items()])
    want = rasterize([(shapes["Tumor: Positive"], 1), (INNER, 0)], (96, 200)) > 0
    np.testing.assert_array_equal(shapes_mask(path, plain, ["tumor"]), want)
    want[5:20, 160] = True
    np.testing.assert_array_equal(shapes_mask(path, plain), want)


def test_coordinates_start_at_a_slides_bounds(saved, tmp_path):
    write_leica(tmp_path / "a.scn", np.zeros((128, 192, 3), np.uint8), (100, 40), (300, 256))
    slide = Nearest(js.open_image(tmp_path / "a.scn"), (150, 128))
    want = np.zeros((150, 128), bool)
    want[55:70, 30:60] = True
    path = saved(annotation(box := shapely.box(20, 10, 80, 40), "Tumor"))
    np.testing.assert_array_equal(shapes_mask(path, slide), want)
    (region,) = strongest_regions(want * 1.0, slide, "attention")["features"]
    assert shapely.geometry.shape(region["geometry"]).equals(box)


@pytest.mark.parametrize(
    ("crs", "stated"), [("EPSG:4326", False), ("EPSG:3857", True), (UTM, False)]
)
def test_shapes_on_earth_are_reprojected(crs, stated, saved, tmp_path):
    scene = js.open_image(write_scene(tmp_path / "a.tif", land(0)[0]))
    placed = shapely.affinity.affine_transform(RING, GRID.to_shapely())
    moved = shapely.geometry.shape(transform_geom(UTM, crs, placed))
    content = {
        "type": "FeatureCollection",
        "features": [feature(moved, Class=30, OBJECTTYPE="Pond")],
    }
    content["features"] += [feature(shapely.box(105, 0, 106, 1), Class=30)]  # beyond its zone
    content |= {"crs": {"type": "name", "properties": {"name": crs}}} if stated else {}
    got = whole(js.open_image(saved(content), like=scene))[0]
    np.testing.assert_array_equal(got, rasterize([(RING, 30)], (96, 200)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": []}, "is not GeoJSON"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1]]]}, "is not GeoJSON"),
        (feature(shapely.box(13.6, 50.5, 13.7, 50.6)), "has coordinates on earth"),
        (feature(shapely.box(900, 0, 950, 9)), "no shape of .* overlaps .* x 900 to 950"),
    ],
)
def test_refusals(content, message, plain, saved):
    with pytest.raises(ValueError, match=message):
        js.open_image(saved(content), like=plain)


def test_starred_classes_are_no_classes(plain, saved):
    region, fold = shapely.box(0, 0, 199, 95), shapely.box(150, 60, 170, 80)
    path = saved(
        [annotation(*own) for own in ((region, "Region*"), (INNER, "Tumor"), (fold, "Fold*"))]
    )
    want = rasterize([(INNER, 1), (fold, 255)], (96, 200))
    np.testing.assert_array_equal(whole(js.open_image(path, like=plain))[0], want)


def test_shapes_that_were_drawn_on_the_whole_canvas(saved, tmp_path):
    write_leica(tmp_path / "a.scn", np.zeros((128, 192, 3), np.uint8), (100, 40), (300, 256))
    slide, box = js.open_image(tmp_path / "a.scn"), shapely.box(60, 150, 220, 200)
    got = whole(js.open_image(saved(annotation(box, "Tumor")), like=slide))[0]
    np.testing.assert_array_equal(got, rasterize([box], (300, 256)))


def test_a_long_edge_follows_its_parallel(saved, tmp_path):
    grid = rasterio.Affine(200, 0, 450_000, 0, -200, 6_700_000)
    scene = js.open_image(write_scene(tmp_path / "a.tif", np.zeros((500, 500), np.uint8), grid))
    got = whole(js.open_image(saved(feature(shapely.box(9, 60, 21, 62))), like=scene))[0]
    x, y = rasterio.transform.xy(grid, *np.indices(got.shape).reshape(2, -1))
    latitudes = np.reshape(rasterio.warp.transform(UTM, "EPSG:4326", x, y)[1], got.shape)
    assert (got != (latitudes > 60)).sum() < 5 and 0.3 < got.mean() < 0.7


def test_shapes_that_may_have_classes_or_have_no_area(plain, saved):
    path = saved([feature(RING, cover="water"), feature(PAIR, cover="forest")])
    with pytest.raises(ValueError, match="may have their classes in cover"):
        js.open_image(path, like=plain)
    for chosen, count in (("cover", 2), ("none", 1)):
        assert whole(js.open_image(path, like=plain, class_property=chosen)).max() == count
    with pytest.raises(ValueError, match="only points and lines"):
        js.open_image(saved(feature(INNER.boundary)), like=plain)
