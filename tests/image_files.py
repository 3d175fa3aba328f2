"""Read test images back, and write the kinds of file that no dependency writes."""

import struct
import zlib

import numpy as np
import tifffile

from jt_stream.images.regions.gaps import find_valid


def whole(image):
    return image.read(0, 0, *image.shape[1:])


def valid_of(image):
    return whole(find_valid(image).open(image.path))[0] > 0


def png(width, height, depth, colour, rows=b"", interlaced=False, **chunks):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(k.encode(), data) for k, data in parts.items())


def packed(values, bits):
    """Pack each row of `bits`-bit values into bytes, highest bit first."""
    digits = values[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1).astype(np.uint8), 1)


def write_packed_tiff(path, values, bits, photometric=1, signed=False):
    data, (height, width) = packed(values, bits).tobytes(), values.shape
    tags = {256: width, 257: height, 258: bits, 262: photometric, 273: 8, 279: len(data)}
    tags[339] = 1 + signed
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def write_aperio(path, levels, **settings):
    with tifffile.TiffWriter(path) as writer:
        for level in levels:
            description = "Aperio Image Library v11\n|MPP = 0.25"
            writer.write(level, tile=(64, 64), description=description, metadata=None, **settings)


def write_leica(path, pixels, corner, canvas):
    """Write an SCN slide with one scan of (H, W, 3) pixels, at a corner on a larger canvas."""
    (height, width, _), nanometres = pixels.shape, 500
    top, left, rows, columns, down, across = (
        n * nanometres for n in (*corner, height, width, *canvas)
    )
    description = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{across}" sizeY="{down}"><image>
    <pixels sizeX="{width}" sizeY="{height}">
    <dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{columns}" sizeY="{rows}" offsetX="{left}" offsetY="{top}"/>
    <device model="Leica SCN400" version="1"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    tifffile.imwrite(path, pixels, tile=(64, 64), description=description, metadata=None)
